#pragma once

#include <span>
#include <vector>

#include "quant/measuring/references.h"

namespace octile {

/// What the `actual` outputs for each of the references' batches make of the float model's classes, tokens, boxes or
/// embeddings.
std::vector<TaskResult> compare_tasks(const Model& model, const Testbed& testbed, const References& references,
                                      std::span<const TensorMap> actual);

}  // namespace octile
