#include "arrays.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/tensors.h"

namespace octile::python {
namespace {

namespace nb = nanobind;
using Code = nb::dlpack::dtype_code;

constexpr std::array<std::pair<DataType, Code>, 13> kTypes{{
    {DataType::Float16, Code::Float},
    {DataType::Float32, Code::Float},
    {DataType::Float64, Code::Float},
    {DataType::BFloat16, Code::Bfloat},
    {DataType::Int8, Code::Int},
    {DataType::Int16, Code::Int},
    {DataType::Int32, Code::Int},
    {DataType::Int64, Code::Int},
    {DataType::UInt8, Code::UInt},
    {DataType::UInt16, Code::UInt},
    {DataType::UInt32, Code::UInt},
    {DataType::UInt64, Code::UInt},
    {DataType::Bool, Code::Bool},
}};

/// Has no bits if DLPack has no such type.
nb::dlpack::dtype dlpack_type(DataType type) {
  const auto* const row = std::ranges::find(kTypes, type, &std::pair<DataType, Code>::first);
  if (row == kTypes.end()) return {};
  return {static_cast<std::uint8_t>(row->second), static_cast<std::uint8_t>(element_bits(type)), 1};
}

template <typename Exported>
Exported exported(std::shared_ptr<void> memory, DataType type, const Shape& shape, int device_type, int device) {
  void* const address = memory.get();
  const nb::capsule owner(new std::shared_ptr<void>(std::move(memory)),
                          [](void* held) noexcept { delete static_cast<std::shared_ptr<void>*>(held); });
  const std::vector<std::size_t> sizes(shape.begin(), shape.end());
  return Exported(address, sizes.size(), sizes.data(), owner, nullptr, dlpack_type(type), device_type, device);
}

}  // namespace

Shape shape_of(const Array& array) { return {array.shape_ptr(), array.shape_ptr() + array.ndim()}; }

DataType type_of(const Array& array) {
  const auto* const row =
      std::ranges::find_if(kTypes, [&](const auto& entry) { return dlpack_type(entry.first) == array.dtype(); });
  return row == kTypes.end() ? DataType::Unknown : row->first;
}

std::string device_of(const Array& array) {
  const int kind = array.device_type();
  if (kind == nb::device::cpu::value || kind == nb::device::cuda_host::value) return "cpu";
  if (kind == nb::device::cuda::value || kind == nb::device::cuda_managed::value)
    return formatted("cuda:{}", array.device_id());
  fail_input("Cannot use a tensor on DLPack's device type {}. Move it to the CPU or a CUDA GPU.", kind);
}

bool is_dense(const Array& array) {
  if (array.size() == 0) return true;
  const Shape strides = dense_strides(shape_of(array));
  for (std::size_t axis = 0; axis < array.ndim(); ++axis) {
    if (array.shape(axis) > 1 && array.stride(axis) != strides[axis]) return false;
  }
  return true;
}

Tensor borrow(const Array& array, const std::string& name) {
  if (type_of(array) == DataType::Unknown || device_of(array) != "cpu" || !is_dense(array)) {
    fail_input("Cannot use '{}': it is not a contiguous array of real numbers in host memory. Convert it.", name);
  }
  return {type_of(array), shape_of(array), {std::shared_ptr<void>(), const_cast<void*>(array.data())}};
}

NumpyArray to_numpy(const Tensor& tensor, const std::string& name) {
  const auto held =
      std::make_shared<Tensor>(tensor.type() == DataType::BFloat16 ? cast(tensor, DataType::Float32) : tensor);
  if (dlpack_type(held->type()).bits == 0) {
    fail_input("Cannot return '{}': its type, {}, has no NumPy array. Cast it in the model.", name,
               type_name(tensor.type()));
  }
  return exported<NumpyArray>({held, held->data()}, held->type(), held->shape(), nb::device::cpu::value, 0);
}

ExportedArray export_from_gpu(std::shared_ptr<void> memory, DataType type, const Shape& shape, int gpu) {
  return exported<ExportedArray>(std::move(memory), type, shape, nb::device::cuda::value, gpu);
}

}  // namespace octile::python
