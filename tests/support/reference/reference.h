#pragma once

// Models written in ONNX's text syntax, and an oracle that shares no code with Octile's reader or writer.

#include <gtest/gtest.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "graph/graph.h"

namespace octile::testing {

/// The bytes of an ONNX file. `text` is a graph without its name, as in "(float[N,3] x) => (float[N,3] y) {...}", and
/// any functions. Inputs named w... become random constants over [-1, 1] or all of an 8-bit type, and v... over
/// [0.5, 1.5]; they stay listed as inputs, as in old exports. The domains com.microsoft and private are imported.
std::string onnx_from_text(const std::string& text, std::int64_t opset = 17);
Model model_from_bytes(const std::string& bytes);
inline Model model_from_text(const std::string& text, std::int64_t opset = 17) {
  return model_from_bytes(onnx_from_text(text, opset));
}

/// Runs the bytes of an ONNX file in ONNX Runtime with optimizations off. Throws its exceptions.
TensorMap run_in_stock_runtime(const std::string& bytes, const TensorMap& feed);
bool stock_runtime_loads(const std::string& bytes);
/// What ONNX's checker, with strict shape inference, has against the file; empty if nothing.
std::string checker_complaint(const std::filesystem::path& file);
/// Adds the input or output `name` of `graph` from a file of ONNX's test data: a tensor, a sequence or an optional.
void read_value_file(const std::filesystem::path& file, const Graph& graph, const std::string& name,
                     TensorMap& tensors);

/// Floats over [-1, 1], 8-bit integers over their range and other types over [0, 1]. Dynamic axes get `length`.
TensorMap random_feed(const Graph& graph, std::int64_t length = 2, std::uint32_t seed = 1);
std::map<std::string, Shape> shapes_of(const TensorMap& tensors);
/// The operators of the main graph in order, as in "Conv Relu".
std::string operators_of(const Model& model);

/// Whether names, types and shapes are equal, and each element is within `absolute` + `relative` * |expected|.
::testing::AssertionResult outputs_match(const TensorMap& expected, const TensorMap& actual, double absolute = 1e-5,
                                         double relative = 1e-4);

}  // namespace octile::testing
