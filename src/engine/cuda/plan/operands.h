#pragma once

// A Step's operands in the form that kernels take.

#include <algorithm>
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
/// Whether a window of the convolution may read padding that is not zero bytes.
bool pads_with_zero_point(const Step& convolution);
bool is_same_view(const Operand& first, const Operand& second);

/// 0 unless it is Int32 or Int64.
int integer_bytes(const Operand& operand);
View view_of(const Operand& operand, const Memory& memory);
/// The view without its address.
View format_of(const Operand& operand);
Image image_of(const Operand& operand, const Memory& memory);
Pixels pixels_of(const Operand& operand, const Memory& memory);
Pixels rows_of(const Operand& operand, const Memory& memory);
Strided strided_of(const Operand& operand, const Memory& memory);
/// Four bytes that stand for real zero.
std::uint32_t padding_of(const Operand& operand);

/// `merged_axes`, but at least one, as a kernel needs.
std::vector<StridedAxis> axes_of(const Step& step, int skipped = -1);
Walk walk_of(const std::vector<StridedAxis>& axes);

/// Blocks of kBlockThreads for so many threads.
Extent blocks_for(std::int64_t threads);

const void* upload_bytes(std::span<const std::byte> bytes, const Memory& memory);

/// A small table on the device, shared by content.
template <typename T>
const T* upload(const std::vector<T>& values, const Memory& memory) {
  return static_cast<const T*>(upload_bytes(std::as_bytes(std::span(values)), memory));
}

/// The address that `find` gives, for a table that is the same at all sizes of its task.
template <typename Find>
auto once(TableKey key, const Memory& memory, const Find& find) -> decltype(find()) {
  if (memory.known == nullptr) return find();
  key.layer = memory.layer;
  const auto known = std::ranges::find(*memory.known, key, &KnownTables::value_type::first);
  return static_cast<decltype(find())>(known != memory.known->end() ? known->second
                                                                    : memory.known->emplace_back(key, find()).second);
}

/// `values` of the task's own, filled up with zeros.
const float* upload_padded(const char* purpose, const std::vector<float>& values, int length, const Memory& memory);

}  // namespace octile::cuda
