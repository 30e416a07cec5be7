#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

#include "graph/graph.h"

namespace octile {

/// Models older than this are upgraded when they are read, so that every later stage sees one form of each operator.
constexpr std::int64_t kMinimumOpset = 13;

/// Reads and validates an ONNX file. External data is mapped, not copied. Local functions are inlined, Constant nodes
/// become constants, nodes are sorted and given unique names, and the opset is raised to kMinimumOpset.
Model load_model(const std::filesystem::path& path);
/// The same from memory, without external data. `source` names it in errors.
Model parse_model(std::span<const std::byte> bytes, const std::string& source);

/// Writes atomically. Large constants go to `path` + ".data" when the model would pass protobuf's 2 GB limit.
void save_model(const Model& model, const std::filesystem::path& path);
/// The bytes of a self-contained ONNX file, which must be under 2 GB.
std::string serialize_model(const Model& model);

/// Raises the standard opset to at least `version`, with the same results.
void upgrade_opset(Model& model, std::int64_t version);

/// Fills `graph.specs` with whatever ONNX can infer from the inputs and constants. Unknown operators are no error.
void infer_shapes(Model& model);

}  // namespace octile
