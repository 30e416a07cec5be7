#include "data/array.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "data/size_limits.h"

namespace octile {
namespace {

/// Reads a tensor of `shape` that lies in `runs` equal parts, `stride` bytes apart.
Tensor read_runs(const Array& array, const Shape& shape, std::int64_t offset, std::int64_t runs, std::int64_t stride) {
  const std::int64_t width = element_size(array.type);
  if (element_count(shape) * width > kMaxLoadedBytes) {
    fail_input("Cannot read {}: {} {} values at once are over the limit of {} GiB. Store smaller samples, in C order.",
               array.bytes.name, shape_text(shape), type_name(array.type), kMaxLoadedBytes >> 30);
  }
  // A compressed file only claims its size, so much memory is not set aside before the last byte has been seen.
  if (const std::int64_t size = element_count(shape) * width; size > Spool::kMemoryBytes) {
    read_text(array.bytes, array.offset + offset + (runs - 1) * stride + size / runs - 1, 1);
  }
  Tensor tensor(array.type, shape);
  const std::span bytes(static_cast<std::byte*>(tensor.data()), tensor.byte_size());
  if (bytes.empty()) return tensor;
  const std::size_t run_bytes = bytes.size() / runs;
  for (std::int64_t run = 0; run < runs; ++run) {
    array.bytes.read(array.offset + offset + run * stride, bytes.subspan(run * run_bytes, run_bytes));
  }
  if (array.big_endian && width > 1) {
    for (std::size_t start = 0; start < bytes.size(); start += width) std::ranges::reverse(bytes.subspan(start, width));
  }
  return tensor;
}

}  // namespace

Array checked(Array array) {
  constexpr double kMostElements = 1e14;
  double elements = 1;  // In double, and without zeros, so that no product of some dimensions overflows later.
  for (const std::int64_t size : array.shape) elements *= std::max(1.0, static_cast<double>(size));
  if (std::ssize(array.shape) > kMaxArrayRank || elements > kMostElements) {
    fail_input("Cannot read {}: its header gives the impossible shape {}. Write it again.", array.bytes.name,
               shape_text(array.shape));
  }
  if (array.offset + element_count(array.shape) * element_size(array.type) > array.bytes.size) {
    fail_truncated(array.bytes.name);
  }
  return array;
}

Tensor read_whole(const Array& array) { return read_runs(array, array.shape, 0, 1, 0); }

Tensor read_slice(const Array& array, int axis, std::int64_t index) {
  const std::int64_t run_bytes = dense_strides(array.shape)[axis] * element_size(array.type);
  const std::int64_t runs = element_count({array.shape.begin(), array.shape.begin() + axis});
  Shape shape = array.shape;
  shape[axis] = 1;
  return read_runs(array, shape, index * run_bytes, runs, array.shape[axis] * run_bytes);
}

Array array_of(const Tensor& tensor, std::string name) {
  const auto read = [tensor](std::int64_t offset, std::span<std::byte> into) {
    std::copy_n(static_cast<const std::byte*>(tensor.data()) + offset, into.size(), into.begin());
  };
  return {.bytes = {std::move(name), static_cast<std::int64_t>(tensor.byte_size()), read},
          .type = tensor.type(),
          .shape = tensor.shape()};
}

Array append_to(Spool& spool, const Tensor& tensor) {
  const std::int64_t offset = spool.size();
  spool.append({static_cast<const std::byte*>(tensor.data()), tensor.byte_size()});
  return {spool.bytes(), offset, tensor.type(), tensor.shape()};
}

}  // namespace octile
