#include "graph/model_limits.h"

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"

namespace octile {

std::string shape_excess(const Shape& shape) {
  if (std::ssize(shape) > kMaxTensorRank) {
    return formatted("{} dimensions, over the limit of {}", shape.size(), kMaxTensorRank);
  }
  double elements = 1;
  for (const std::int64_t size : shape) elements *= std::max(1.0, static_cast<double>(size));
  if (elements <= kMaxTensorElements) return "";
  return formatted("the shape {}, over the limit of {} elements", shape_text(shape), kMaxTensorElements);
}

}  // namespace octile
