// Integer arithmetic, running sums, ranks and picks. They serve masks, positions and the tails of detectors, which are
// too small to deserve vectors.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/cpu/kernel.h"

namespace octile::cpu {
namespace {

/// The lines of a step along one axis, with a call for each.
class LineWalk {
 public:
  using Offsets = decltype(StridedAxis::strides);

  LineWalk(const Step& step, int axis) : along_(axis_of(step, axis)), others_(merged_axes(step, axis)) {
    places_.emplace_back(step.outputs[0]);
    for (const Operand& input : step.inputs) places_.emplace_back(input);
  }

  [[nodiscard]] std::int64_t length() const { return along_.length; }

  /// `run(line, workspace)`, where `line(operand, count)` is a Block of the output or of an input.
  template <typename Run>
  [[nodiscard]] Kernel kernel(std::string name, std::int64_t scratch_bytes, Run run) const {
    std::int64_t lines = 1;
    for (const StridedAxis& axis : others_) lines *= axis.length;
    Kernel kernel =
        kernel_of_items(std::move(name), lines, 8 * length(), [*this, run](std::int64_t item, Workspace& workspace) {
          Offsets offsets{};
          for (const StridedAxis& axis : others_) {
            for (std::size_t i = 0; i < places_.size(); ++i) offsets[i] += item % axis.length * axis.strides[i];
            item /= axis.length;
          }
          run(
              [&](int operand, std::int64_t count) {
                return places_[operand].block(workspace, offsets[operand], 1, 0, count, along_.strides[operand]);
              },
              workspace);
        });
    kernel.scratch_bytes = scratch_bytes;
    return kernel;
  }

 private:
  StridedAxis along_;
  std::vector<StridedAxis> others_;
  std::vector<Place> places_;
};

template <typename T>
T& element_of(const Block& line, std::int64_t i) {
  return reinterpret_cast<T*>(line.data)[i * line.column_stride];
}

std::int64_t integer_at(const Block& line, std::int64_t i) {
  switch (line.type) {
    case DataType::Int64: return element_of<std::int64_t>(line, i);
    case DataType::Int32: return element_of<std::int32_t>(line, i);
    case DataType::Int8: return element_of<std::int8_t>(line, i);
    case DataType::UInt8: return element_of<std::uint8_t>(line, i);
    default: return truncated(element_of<float>(line, i));
  }
}

void set_integer(const Block& line, std::int64_t i, std::int64_t value) {
  if (line.type == DataType::Int64) {
    element_of<std::int64_t>(line, i) = value;
  } else if (line.type == DataType::Int32) {
    element_of<std::int32_t>(line, i) = static_cast<std::int32_t>(value);
  } else {
    element_of<std::uint8_t>(line, i) = static_cast<std::uint8_t>(value);
  }
}

std::int64_t floats_bytes(std::int64_t count) { return round_up(count + kMaxLanes, kMaxLanes) * kWordBytes; }

/// A line's real numbers, at the start of the scratch.
float* load_line(const VectorKernels& vectors, const Block& line, const Workspace& workspace) {
  auto* const values = reinterpret_cast<float*>(workspace.scratch);
  vectors.load(line, values, line.columns);
  return values;
}

}  // namespace

Kernel make_kernel(const Integers& integers, const Step& step, const Machine& /*machine*/) {
  const Shape& shape = step.outputs[0].shape;
  const LineWalk walk(step, static_cast<int>(std::ranges::max_element(shape) - shape.begin()));
  const auto last = static_cast<int>(step.inputs.size());
  return walk.kernel("integers", 0, [=, length = walk.length()](const auto& line, Workspace& /*workspace*/) {
    const std::array lines{line(0, length), line(1, length), line(std::min(2, last), length), line(last, length)};
    for (std::int64_t i = 0; i < length; ++i)
      set_integer(lines[0], i, integers(integer_at(lines[1], i), integer_at(lines[2], i), integer_at(lines[3], i)));
  });
}

Kernel make_kernel(const Scan& scan, const Step& step, const Machine& machine) {
  const LineWalk walk(step, scan.axis);
  const auto run = [vectors = machine.set.vectors, length = walk.length()](const auto& line, Workspace& workspace) {
    const Block output = line(0, length);
    const Block input = line(1, length);
    if (is_wide_integer(output.type)) {
      std::int64_t sum = 0;
      for (std::int64_t i = 0; i < length; ++i)
        set_integer(output, i, sum = Integers{Integers::Op::Add}(sum, integer_at(input, i), 0));
      return;
    }
    float* const values = load_line(*vectors, input, workspace);
    std::partial_sum(values, values + length, values);
    vectors->store(values, length, output);
  };
  return walk.kernel("scan", floats_bytes(walk.length()), run);
}

Kernel make_kernel(const Ranking& ranking, const Step& step, const Machine& machine) {
  const LineWalk walk(step, ranking.axis);
  const auto run = [=, vectors = machine.set.vectors, length = walk.length(),
                    count = step.outputs[0].shape[ranking.axis]](const auto& line, Workspace& workspace) {
    const Block input = line(1, length);
    const std::span order(reinterpret_cast<std::int64_t*>(workspace.scratch + floats_bytes(length)), length);
    std::iota(order.begin(), order.end(), 0);
    const float* const values = is_wide_integer(input.type) ? nullptr : load_line(*vectors, input, workspace);
    std::ranges::partial_sort(order, order.begin() + count, {}, [&](std::int64_t i) {
      return std::pair(ranking.key(values ? Ranking::order_of(values[i]) : integer_at(input, i)), i);
    });
    const Block output = line(0, count);
    for (std::int64_t i = 0; i < count; ++i) set_integer(output, i, order[i]);
  };
  return walk.kernel("ranking", floats_bytes(walk.length()) + walk.length() * std::int64_t{sizeof(std::int64_t)}, run);
}

Kernel make_kernel(const Pick& pick, const Step& step, const Machine& machine) {
  const LineWalk walk(step, pick.axis);
  const auto run = [vectors = machine.set.vectors, count = walk.length(), length = step.inputs[1].shape[pick.axis]](
                       const auto& line, Workspace& workspace) {
    const Block indices = line(1, count);
    for (std::int64_t i = 0; i < count; ++i) {
      Block from = line(2, 1);
      Block to = line(0, 1);
      from.data +=
          checked_index(integer_at(indices, i), length, workspace) * from.column_stride * element_size(from.type);
      to.data += i * to.column_stride * element_size(to.type);
      is_wide_integer(to.type) ? set_integer(to, 0, integer_at(from, 0)) : copy_block(*vectors, from, to, workspace);
    }
  };
  return walk.kernel("pick", 0, run);
}

}  // namespace octile::cpu
