#pragma once

// Whether calibration showed that a float layer may multiply in FP16, or a tensor be stored so. No ONNX type says
// "may", so the verdict is in the model's metadata, under the name of the node or tensor.

#include <optional>
#include <string>

#include "graph/graph.h"

namespace octile {

void set_fp16_verdict(Model& model, const std::string& node, bool safe);
/// Nothing if the model gives none.
std::optional<bool> find_fp16_verdict(const Model& model, const std::string& node);
bool has_fp16_verdicts(const Model& model);

/// Calibration showed that the tensor's values fit FP16, in range and in precision.
void allow_fp16_storage(Model& model, const std::string& tensor);
bool allows_fp16_storage(const Model& model, const std::string& tensor);
bool has_fp16_tensors(const Model& model);

/// Of both kinds.
void forget_fp16_verdicts(Model& model);

}  // namespace octile
