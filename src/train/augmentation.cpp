#include "train/augmentation.h"

#include <algorithm>

#include "train/checkpoint.h"

namespace octile::train {

bool is_image(const Tensor& tensor) { return tensor.type() == DataType::Float32 && tensor.shape().size() == 4; }

Tensor augmented(const Tensor& images, bool flip, std::int64_t shift, std::uint64_t seed) {
  constexpr std::int64_t kMostColours = 4;
  const Shape& shape = images.shape();
  const bool channels_last = shape[3] <= kMostColours && shape[1] > kMostColours;
  const std::int64_t height = shape[channels_last ? 1 : 2];
  const std::int64_t width = shape[channels_last ? 2 : 3];
  const std::int64_t pixel = channels_last ? shape[3] : 1;
  const auto draw = [&](std::int64_t number, std::int64_t count) {
    return static_cast<std::int64_t>(seed_for(seed, number) % count);
  };
  const bool mirrors = flip && draw(0, 2) == 1;
  const std::int64_t down = draw(1, 2 * shift + 1) - shift;
  const std::int64_t right = draw(2, 2 * shift + 1) - shift;

  Tensor result(DataType::Float32, shape);
  const float* from = images.values<float>().data();
  float* to = result.values<float>().data();
  const std::int64_t rows = images.size() == 0 ? 0 : images.size() / (width * pixel);
  for (std::int64_t row = 0; row < rows; ++row) {
    if (row % height < down || row % height - down >= height) continue;
    for (std::int64_t x = std::max<std::int64_t>(right, 0); x < std::min(width, width + right); ++x) {
      const std::int64_t source = mirrors ? width - 1 - (x - right) : x - right;
      std::copy_n(from + ((row - down) * width + source) * pixel, pixel, to + (row * width + x) * pixel);
    }
  }
  return result;
}

}  // namespace octile::train
