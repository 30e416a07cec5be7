#pragma once

#include <string>
#include <vector>

#include "quant/target.h"

namespace octile {

/// The target that --target names: "octile", or "NAME:VARIANT". Throws, listing the names, if there is none.
Target find_target(const std::string& name);

/// Each target in its default variant. Calibration watches every tensor that one of them would quantize.
std::vector<Target> all_targets();

}  // namespace octile
