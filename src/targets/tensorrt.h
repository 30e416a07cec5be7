#pragma once

// What TensorRT accepts and runs well, by its headers, its ONNX parser and NVIDIA's own quantizer. The row in
// tensorrt.cpp avoids these faults, and lint finds them in other tools' models.

#include <string>
#include <vector>

#include "quant/target.h"
#include "targets/finding.h"

namespace octile::tensorrt {

constexpr std::int64_t kNewestOpset = 24;

/// Why its parser refuses `node` whatever its precision, with the remedy, or "".
std::string why_not_parsed(const Graph& graph, const Node& node);

/// Why this major version builds no engine if `layer` is quantized, or "".
std::string why_rejected(const Graph& graph, const Node& layer, int version);

/// Why `layer` is slower in INT8 than in FP16, or "".
std::string why_slow(const Graph& graph, const Node& layer);

/// What its parser and builder refuse in a quantized model. `graph.specs` must be filled.
std::vector<Finding> check_acceptance(const Model& model, int version);

/// These words of a call of trtexec, then the inputs' shapes and the engine's file.
std::string engine_command(std::vector<std::string> words, const TargetExport& exported);

}  // namespace octile::tensorrt
