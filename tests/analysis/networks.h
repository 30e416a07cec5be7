#pragma once

#include <string>

#include "../pipeline/job.h"

namespace octile::testing {

const Shape kSampleShape{1, 16, 4, 4};

struct DeepClassifier {
  Model model;
  std::string sensitive;  ///< The name of the layer that INT8 ruins.
};

/// A first layer, `blocks` residual blocks of two layers, and a last one for ten classes. In the middle block, the
/// first layer adds the same large bias to every channel and the second cancels it, so that its input needs a range
/// of which its signal fills little. No scaling of channels repairs that.
DeepClassifier deep_classifier(int blocks);

}  // namespace octile::testing
