#pragma once

#include "pipeline/quantize/job.h"

namespace octile {

/// Runs the model that will be written in ONNX Runtime with its default options, as most users will, and warns if it
/// is refused there or comes out worse than in the check. Returns false if it is of no use in the target's runtime.
bool check_in_stock_runtime(QuantizeJob& job);

}  // namespace octile
