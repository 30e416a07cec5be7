#pragma once

#include <string>
#include <vector>

#include "quant/planner/planner.h"
#include "support/model_builder.h"
#include "targets/targets.h"

namespace octile::testing {

Attributes padded(std::int64_t groups = 1);

/// A stem with a MaxPool, a residual block with a plain skip and one with a projection, pooling, a Gemm and a Softmax.
Model residual_network();

/// Seeded samples for a model with one input, in [-size, size]. A dynamic dimension is 2.
std::vector<TensorMap> samples_for(const Model& model, float size = 1, int count = 4);

/// Of the tensors that calibration watches.
Statistics observe(Model model, const std::vector<TensorMap>& samples);

/// The quantizer's stages in their plainest order, with min-max ranges.
Model quantize_for(const Target& target, Model model, float input_size = 1, Choices choices = {});

/// The notes and warnings that a target gives with its output, on one line each.
std::string advice_for(const Target& target, Model model, const std::string& output = "q.onnx", float input_size = 1);

/// Between the first outputs of two models in ONNX Runtime without optimizations.
double sqnr_between(const Model& reference, const Model& actual, float input_size = 1);

std::vector<Node> nodes_of(const Model& model, const std::string& op);
/// The operator that writes an input of `node`, or "" for a constant or a model input.
std::string source_of(const Model& model, const Node& node, int input);
DataType type_of(const Model& model, const std::string& tensor);

}  // namespace octile::testing
