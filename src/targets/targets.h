#pragma once

#include <string>
#include <vector>

#include "quant/target.h"
#include "targets/finding.h"

namespace octile {

/// The target that --target names: "octile", or "NAME:VARIANT". Throws, listing the names, if there is none.
Target find_target(const std::string& name);

/// The target with FP8 in place of INT8. Throws if it has none.
Target in_float8(Target target);

/// What the target refuses to load in a quantized model. `graph.specs` must be filled.
std::vector<Finding> check_acceptance(const Model& model, const Target& target);

/// The files that the target of this name may write, each after `TargetExport::prefix`.
std::vector<std::string> target_file_names(const std::string& name);
/// Those of every target.
std::vector<std::string> all_target_file_names();

/// Each target for a CPU or a GPU that takes a Q/DQ model, in its default variant. Calibration watches every tensor
/// that one of them would quantize.
std::vector<Target> all_targets();

}  // namespace octile
