#include "engine/cpu/kernel.h"

#include <sys/mman.h>

#include <array>
#include <cstring>
#include <new>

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
                                               const std::function<Tensor()>& pack) {
  return get(formatted("{} {} {} {} {}", convolution.weights_hash, type_name(convolution.weights.type()),
                       shape_text(convolution.weights.shape()), convolution.groups, layout),
             pack);
}

std::shared_ptr<const Tensor> WeightCache::get(const std::string& key, const std::function<Tensor()>& pack) {
  const std::scoped_lock lock(mutex_);
  if (std::shared_ptr<const Tensor> shared = packed_[key].lock()) return shared;
  auto packed = std::make_shared<Tensor>(pack());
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
  } else if (from.column_stride == 2 && to.column_stride == 1 && can_shuffle(from.type, from.columns)) {
    vectors.copy_every_other(from, to);
  } else if (is_8bit(from.type)) {
    copy_elements<std::uint8_t>(from, to);
  } else if (from.type == DataType::Float16) {
    copy_elements<std::uint16_t>(from, to);
  } else {
    copy_elements<float>(from, to);
  }
}

void multiply_rows(const Multiplier& multiplier, const StagedRows& rows, const std::byte* panel, std::int64_t filters,
                   float* sums, std::int64_t sums_pitch) {
  static constexpr std::array<std::int32_t, 2 * kMaxLanes> kZeros{};
  std::array<std::int32_t, kMostStagedRows + 1> offsets;  // NOLINT(*-member-init): only those below are read.
  for (int row = 0; row <= rows.count; ++row) offsets[row] = static_cast<std::int32_t>(row * rows.pitch);
  multiplier.multiply({.rows = {.data = rows.data,
                                .offsets = offsets.data(),
                                .count = static_cast<int>(rows.count),
                                .run_offsets = kZeros.data(),
                                .runs = 1,
                                .run_words = static_cast<int>(rows.words)},
                       .weights = panel,
                       .filters = static_cast<int>(filters),
                       .initial = kZeros.data(),
                       .sums = reinterpret_cast<std::int32_t*>(sums),
                       .sums_pitch = sums_pitch});
}

Tensor allocate_bytes(std::int64_t bytes) {
  constexpr std::int64_t kHugePage = 2 << 20;
  const std::int64_t size = bytes + kMaxVectorBytes;
  if (size < kHugePage / 2) return {DataType::UInt8, {size}};
  // A spare huge page makes room to align; pages that are never touched cost nothing.
  const std::int64_t mapped = round_up(size, kHugePage) + kHugePage;
  void* const block = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) throw std::bad_alloc();
  const std::shared_ptr<void> owner(block, [mapped](void* address) { ::munmap(address, mapped); });
  void* start = block;
  std::size_t space = mapped;
  std::align(kHugePage, size, start, space);
  ::madvise(start, (size + kHugePage / 2) / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {DataType::UInt8, {size}, {owner, start}};
}

}  // namespace octile::cpu
