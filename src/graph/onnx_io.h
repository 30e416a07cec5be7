#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

#include "graph/graph.h"

namespace octile {

/// Models older than this are upgraded when they are read, so that every later stage sees one form of each operator.
constexpr std::int64_t kMinimumOpset = 13;

/// Reads and validates an ONNX file. Nothing refers to the file later. Local functions are inlined, Constant nodes
/// become constants, nodes are sorted and given unique names, and the opset is raised to kMinimumOpset.
Model load_model(const std::filesystem::path& path);
/// The same from memory, without external data. `source` names it in errors.
Model parse_model(std::span<const std::byte> bytes, const std::string& source);

/// Validates, sorts and upgrades a model that was put together in memory, as if it had been read.
void settle_model(Model& model);

/// The bytes of constants that one ONNX file may hold: protobuf's limit of 2 GB, less room for the nodes.
constexpr std::size_t kInlineConstantsLimit = 2'000'000'000;

/// Writes atomically. Large constants go to `path` + ".data" if together they pass `inline_limit`.
void save_model(const Model& model, const std::filesystem::path& path,
                std::size_t inline_limit = kInlineConstantsLimit);
/// The bytes of a self-contained ONNX file, which must be under 2 GB.
std::string serialize_model(const Model& model);
/// The same, but the main graph's large constants are only declared, as external data, and returned in `weights`.
std::string serialize_without_weights(const Model& model, TensorMap& weights);

/// Raises the standard opset to at least `version`, with the same results.
void upgrade_opset(Model& model, std::int64_t version);

/// Fills `graph.specs` with whatever ONNX can infer from the inputs and constants. Unknown operators are no error.
void infer_shapes(Model& model);

}  // namespace octile
