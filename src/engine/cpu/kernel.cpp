#include "engine/cpu/kernel.h"

#include <cstring>

#include "core/error.h"

namespace octile::cpu {
namespace {

template <typename T>
void copy_elements(const Block from, const Block to) {
  for (std::int64_t row = 0; row < from.rows; ++row) {
    const T* source = reinterpret_cast<const T*>(from.data) + row * from.row_stride;
    T* target = reinterpret_cast<T*>(to.data) + row * to.row_stride;
    if (from.column_stride == 1 && to.column_stride == 1) {
      std::memcpy(target, source, from.columns * sizeof(T));
      continue;
    }
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < from.columns; ++i) target[i * to.column_stride] = source[i * from.column_stride];
  }
}

}  // namespace

std::shared_ptr<const Tensor> WeightCache::get(const Convolution& convolution, const std::string& layout,
                                               std::int64_t bytes, const std::function<void(std::byte*)>& pack) {
  const std::string key = formatted("{} {} {} {} {}", convolution.weights_hash, type_name(convolution.weights.type()),
                                    shape_text(convolution.weights.shape()), convolution.groups, layout);
  if (std::shared_ptr<const Tensor> shared = packed_[key].lock()) return shared;
  auto packed = std::make_shared<Tensor>(allocate_bytes(bytes));
  pack(static_cast<std::byte*>(packed->data()));
  packed_[key] = packed;
  return packed;
}

Image::Image(const Operand& operand)
    : Place(operand),
      images(operand.shape[0]),
      channels(operand.shape[1]),
      height(operand.shape[2]),
      width(operand.shape[3]),
      image_stride(operand.strides[0]),
      channel_stride(channels == 1 ? 1 : operand.strides[1]),
      row_stride(operand.strides[2]),
      pixel_stride(operand.strides[3]) {}

void copy_block(const VectorKernels& vectors, const Block& from, const Block& to, Workspace& workspace) {
  if (from.type != to.type || from.grid != to.grid) {
    vectors.load(from, workspace.first, from.columns);
    vectors.store(workspace.first, from.columns, to);
  } else if (is_8bit(from.type)) {
    copy_elements<std::uint8_t>(from, to);
  } else if (from.type == DataType::Float16) {
    copy_elements<std::uint16_t>(from, to);
  } else {
    copy_elements<float>(from, to);
  }
}

Tensor allocate_bytes(std::int64_t bytes) { return {DataType::UInt8, {bytes + kMaxVectorBytes}}; }

}  // namespace octile::cpu
