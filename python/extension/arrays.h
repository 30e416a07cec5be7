#pragma once

// Between Octile's tensors and DLPack's.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <string>

#include "octile/tensor.h"

namespace octile::python {

/// Anything with `__dlpack__` or the buffer protocol, on any device and with any strides.
using Array = nanobind::ndarray<nanobind::ro>;
using NumpyArray = nanobind::ndarray<nanobind::numpy>;
/// Has `__dlpack__`, so that any framework can take it over.
using ExportedArray = nanobind::ndarray<nanobind::array_api>;

Shape shape_of(const Array& array);
/// Unknown if ONNX has no such type.
DataType type_of(const Array& array);
/// "cpu" or "cuda:N".
std::string device_of(const Array& array);
bool is_dense(const Array& array);

/// Shares the elements of a dense array in host memory, which must outlive the tensor.
Tensor borrow(const Array& array, const std::string& name);
/// Shares the tensor's elements. NumPy has no bfloat16, so that becomes float32.
NumpyArray to_numpy(const Tensor& tensor, const std::string& name);
ExportedArray export_from_gpu(std::shared_ptr<void> memory, DataType type, const Shape& shape, int gpu);

}  // namespace octile::python
