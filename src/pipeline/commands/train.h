#pragma once

#include "octile/data.h"

namespace octile {

/// A few hundred samples of training data, drawn at random, on which to calibrate.
DataOptions calibration_part(DataOptions data);

}  // namespace octile
