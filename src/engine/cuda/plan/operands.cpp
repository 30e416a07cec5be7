#include "engine/cuda/plan/operands.h"

#include <algorithm>
#include <bit>

#include "core/hash.h"
#include "core/tensors.h"

namespace octile::cuda {

Divisor divisor(std::int64_t value) {
  const auto number = static_cast<std::uint64_t>(value);
  const auto shift = static_cast<std::uint32_t>(std::bit_width(number - 1));
  const std::uint64_t multiplier = (((std::uint64_t{1} << shift) - number) << 32U) / number + 1;
  return {static_cast<std::uint32_t>(number), static_cast<std::uint32_t>(multiplier), shift};
}

Raster raster(std::int64_t images, std::int64_t height, std::int64_t width) {
  return {divisor(height), divisor(width), static_cast<int>(images * height * width)};
}

Raster raster_of(const Operand& operand) { return raster(operand.shape[0], operand.shape[2], operand.shape[3]); }

Extent extent_of(const Operand& operand) {
  return {static_cast<int>(operand.shape[2]), static_cast<int>(operand.shape[3])};
}

Taps taps_of(const Window& window) {
  const auto extent = [](const std::array<int, 2>& pair) { return Extent{pair[0], pair[1]}; };
  return {extent(window.kernel), extent(window.stride), extent(window.dilation), extent(window.pad)};
}

Function function_of(const Activation& activation) { return {activation.kind, activation.alpha, activation.beta}; }

Multiplier multiplier_of(DataType input) {
  if (is_8bit(input)) return input == DataType::Int8 ? Multiplier::Int8 : Multiplier::UInt8;
  if (input == DataType::Float8E4M3) return Multiplier::Float8;
  return input == DataType::Float16 ? Multiplier::Half : Multiplier::Float;
}

int integer_bytes(const Operand& operand) {
  return is_float(operand.type) || is_8bit(operand.type) ? 0 : static_cast<int>(element_size(operand.type));
}

View format_of(const Operand& operand) {
  const bool flipped = operand.type == DataType::Int8;
  return {.storage = static_cast<Storage>(element_size(operand.type)),
          .scale = operand.grid.scale,
          .inverse_scale = 1 / operand.grid.scale,
          .zero = static_cast<float>(operand.grid.zero_point + (flipped ? 128 : 0)),
          .flip = flipped ? 0x80808080 : 0,
          .float8 = operand.type == DataType::Float8E4M3};
}

View view_of(const Operand& operand, const Memory& memory) {
  View view = format_of(operand);
  view.data = memory.buffer(operand.buffer) + operand.offset * element_size(operand.type);
  return view;
}

Image image_of(const Operand& operand, const Memory& memory) {
  const auto length = [&](int axis) { return static_cast<int>(operand.shape[axis]); };
  const auto stride = [&](int axis) { return length(axis) == 1 ? 0 : static_cast<int>(operand.strides[axis]); };
  return {view_of(operand, memory), length(1), length(2), length(3), stride(0), stride(1), stride(2), stride(3)};
}

Pixels pixels_of(const Operand& operand, const Memory& memory) {
  return {view_of(operand, memory), static_cast<int>(pixel_pitch(operand))};
}

Pixels rows_of(const Operand& operand, const Memory& memory) {
  return {view_of(operand, memory), static_cast<int>(operand.strides[0])};
}

Strided strided_of(const Operand& operand, const Memory& memory) {
  Strided strided{view_of(operand, memory)};
  std::ranges::copy(operand.strides, strided.strides);
  return strided;
}

bool pads_with_zero_point(const Step& convolution) {
  const Window& window = std::get<Convolution>(convolution.operation).window;
  const Operand& input = convolution.inputs[0];
  const auto leaves_input = [&](int axis) {
    const std::int64_t last_start = (convolution.outputs[0].shape[2 + axis] - 1) * window.stride[axis];
    return window.pad[axis] != 0 ||
           last_start + std::int64_t{window.kernel[axis] - 1} * window.dilation[axis] >= input.shape[2 + axis];
  };
  return input.grid.zero_point != 0 &&
         (leaves_input(0) || leaves_input(1) || std::get<Convolution>(convolution.operation).planes);
}

bool is_same_view(const Operand& first, const Operand& second) {
  if (first.shape != second.shape) return false;
  for (std::size_t axis = 0; axis < first.shape.size(); ++axis) {
    if (first.shape[axis] > 1 && first.strides[axis] != second.strides[axis]) return false;
  }
  return first.buffer == second.buffer && first.offset == second.offset && same_format(first, second);
}

std::uint32_t padding_of(const Operand& operand) {
  return static_cast<std::uint8_t>(operand.grid.zero_point) * 0x01010101U;
}

std::vector<StridedAxis> axes_of(const Step& step, int skipped) {
  std::vector<StridedAxis> axes = merged_axes(step, skipped);
  if (axes.empty()) axes.emplace_back();
  return axes;
}

Walk walk_of(const std::vector<StridedAxis>& axes) {
  Walk walk{.count = 1};
  for (const StridedAxis& axis : axes) {
    walk.lengths[walk.rank] = divisor(axis.length);
    for (int operand = 0; operand <= kMaxInputs; ++operand)
      walk.strides[operand][walk.rank] = static_cast<int>(axis.strides[operand]);
    walk.count *= static_cast<int>(axis.length);
    ++walk.rank;
  }
  return walk;
}

Extent blocks_for(std::int64_t threads) { return {1, static_cast<int>(ceil_div(threads, kBlockThreads))}; }

const void* upload_bytes(std::span<const std::byte> bytes, const Memory& memory) {
  return memory.table(std::to_string(hash_bytes(bytes)), [&] { return Bytes(bytes.begin(), bytes.end()); });
}

const float* upload_padded(const char* purpose, const std::vector<float>& values, int length, const Memory& memory) {
  return once({purpose, {length}}, memory, [&] {
    std::vector<float> padded = values;
    padded.resize(length);
    return upload(padded, memory);
  });
}

}  // namespace octile::cuda
