#pragma once

// A Step's operands in the form that kernels take.

#include <span>

#include "engine/cuda/plan/task.h"

namespace octile::cuda {

Divisor divisor(std::int64_t value);
Raster raster(std::int64_t images, std::int64_t height, std::int64_t width);
/// The pixels of an N x C x H x W operand.
Raster raster_of(const Operand& operand);
Extent extent_of(const Operand& operand);
Taps taps_of(const Window& window);
Function function_of(const Activation& activation);
Multiplier multiplier_of(DataType input);

View view_of(const Operand& operand, const Memory& memory);
/// The view without its address.
View format_of(const Operand& operand);
Image image_of(const Operand& operand, const Memory& memory);
Strided strided_of(const Operand& operand, const Memory& memory);
/// Four bytes that stand for real zero.
std::uint32_t padding_of(const Operand& operand);

/// Blocks of kBlockThreads for so many threads.
Extent blocks_for(std::int64_t threads);

const void* upload_bytes(std::span<const std::byte> bytes, const Memory& memory);

/// A small table on the device, shared by content.
template <typename T>
const T* upload(const std::vector<T>& values, const Memory& memory) {
  return static_cast<const T*>(upload_bytes(std::as_bytes(std::span(values)), memory));
}

}  // namespace octile::cuda
