#include "graph/window.h"

#include <algorithm>

#include "core/tensors.h"

namespace octile {

SlidingWindow sliding_window(const Node& node, const Shape& input, const Shape& kernel) {
  const std::size_t rank = kernel.size();
  SlidingWindow window{kernel, node.integers("strides", Shape(rank, 1)), node.integers("dilations", Shape(rank, 1))};
  const Shape pads = node.integers("pads", Shape(2 * rank));
  const auto mode = node.attribute<std::string>("auto_pad", "NOTSET");
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const std::int64_t stride = window.strides.at(axis);
    const std::int64_t reach = (kernel[axis] - 1) * window.dilations.at(axis) + 1;
    std::int64_t before = pads.at(axis);
    std::int64_t after = pads.at(rank + axis);
    if (mode.starts_with("SAME")) {
      const std::int64_t total =
          std::max<std::int64_t>((ceil_div(input.at(axis), stride) - 1) * stride + reach - input[axis], 0);
      before = mode == "SAME_UPPER" ? total / 2 : total - total / 2;
      after = total - before;
    }
    window.pad_before.push_back(before);
    window.pad_after.push_back(after);
    window.output.push_back((input.at(axis) + before + after - reach) / stride + 1);
  }
  return window;
}

}  // namespace octile
