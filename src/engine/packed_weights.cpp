#include "engine/packed_weights.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/magnitude.h"
#include "core/tensors.h"

namespace octile {

float PackedRow::unit() const {
  const float largest = largest_magnitude(scales);
  return largest > 0 ? std::ldexp(2.0F, std::min(std::ilogb(largest), 126)) : 0;
}

PackedRow packed_row(const PackedProduct& product, std::int64_t column) {
  const PackedMatrix* part = product.parts.data();
  for (; column >= part->scales.shape()[0]; ++part) column -= part->scales.shape()[0];
  const std::int64_t blocks = part->scales.shape()[1];
  const std::int64_t bytes = blocks * product.block * product.bits / 8;
  const auto* zero_points = static_cast<const std::uint8_t*>(part->zero_points.data());
  return {part->levels.values<std::uint8_t>().subspan(column * bytes, bytes),
          part->scales.values<float>().subspan(column * blocks, blocks),
          zero_points ? zero_points + column * blocks : nullptr, product.bits};
}

bool has_zero_points(const PackedProduct& product) {
  return std::ranges::any_of(product.parts, [](const PackedMatrix& part) { return part.zero_points.size() > 0; });
}

std::string weights_key(const PackedProduct& product) {
  std::string key = formatted("packed {} {} {}", product.bits, product.block, product.gated);
  for (const PackedMatrix& part : product.parts) key += formatted(" {}", part.hash);
  return key;
}

}  // namespace octile
