#pragma once

#include <cstdint>

#include "octile/tensor.h"

namespace octile::train {

/// Whether `augmented` can take it: four-dimensional floats, with the channels second or, if they are few, last.
bool is_image(const Tensor& tensor);

/// `images`, mirrored by chance if `flip`, and moved by up to `shift` pixels each way. What comes in from outside is 0.
Tensor augmented(const Tensor& images, bool flip, std::int64_t shift, std::uint64_t seed);

}  // namespace octile::train
