#pragma once

#include <cstdint>
#include <span>

#include "analysis/pairing.h"
#include "octile/analyze.h"
#include "quant/measuring/testbed.h"

namespace octile {

/// Measures each layer on `batches`, and its effect on the testbed's judged tensors on the first `effect_batches` of
/// them. A batch costs four passes through the model, and its effects half a pass more for each layer, or for each
/// group of them that `places_per_rerun` allows.
///
/// Everything runs by the ONNX definition, so looking at a tensor changes no value.
Analysis measure_layer_errors(const PairedModels& models, const Testbed& testbed, std::span<const Batch> batches,
                              std::int64_t effect_batches);

}  // namespace octile
