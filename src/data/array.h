#pragma once

#include <cstdint>

#include "data/bytes.h"
#include "octile/tensor.h"

namespace octile {

/// A row-major array in a file, of which a sample reads one slice.
struct Array {
  Bytes bytes;
  std::int64_t offset = 0;  ///< Of the first element.
  DataType type = DataType::Unknown;
  Shape shape;
  bool big_endian = false;
};

/// Returns `array` if its shape is within the limits and its bytes hold all of it.
Array checked(Array array);

Tensor read_whole(const Array& array);
/// The elements at `index` of `axis`, which stays as a dimension of 1.
Tensor read_slice(const Array& array, int axis, std::int64_t index);

/// The array whose elements `tensor` holds.
Array array_of(const Tensor& tensor, std::string name);
/// Keeps a copy of `tensor` in `spool`.
Array append_to(Spool& spool, const Tensor& tensor);

}  // namespace octile
