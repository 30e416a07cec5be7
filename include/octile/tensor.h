#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

namespace octile {

/// Element types, numbered as in ONNX. A model may carry other ONNX numbers; those pass through untouched.
enum class DataType : std::uint8_t {
  Unknown = 0,
  Float32 = 1,
  UInt8 = 2,
  Int8 = 3,
  UInt16 = 4,
  Int16 = 5,
  Int32 = 6,
  Int64 = 7,
  String = 8,
  Bool = 9,
  Float16 = 10,
  Float64 = 11,
  UInt32 = 12,
  UInt64 = 13,
  BFloat16 = 16,
  Float8E4M3 = 17,
};

/// The DataType of a C++ arithmetic type.
template <typename T>
consteval DataType data_type_of() {
  if (std::is_same_v<T, float>) return DataType::Float32;
  if (std::is_same_v<T, double>) return DataType::Float64;
  if (std::is_same_v<T, bool>) return DataType::Bool;
  if (std::is_same_v<T, std::int8_t>) return DataType::Int8;
  if (std::is_same_v<T, std::uint8_t>) return DataType::UInt8;
  if (std::is_same_v<T, std::int16_t>) return DataType::Int16;
  if (std::is_same_v<T, std::uint16_t>) return DataType::UInt16;
  if (std::is_same_v<T, std::int32_t>) return DataType::Int32;
  if (std::is_same_v<T, std::uint32_t>) return DataType::UInt32;
  if (std::is_same_v<T, std::int64_t>) return DataType::Int64;
  if (std::is_same_v<T, std::uint64_t>) return DataType::UInt64;
  return DataType::Unknown;
}

using Shape = std::vector<std::int64_t>;

/// A dense row-major array in host memory. Copies share their elements; `clone` makes an independent one.
class Tensor {
 public:
  Tensor() = default;
  /// Allocates zeroed elements, aligned to 64 bytes.
  Tensor(DataType type, Shape shape);
  /// Wraps memory that `data` keeps alive (use the aliasing constructor of shared_ptr to borrow).
  Tensor(DataType type, Shape shape, std::shared_ptr<void> data);

  /// Copies `values`, whose count must match `shape`.
  template <typename T>
  static Tensor from(Shape shape, const std::vector<T>& values) {
    return copy_of(data_type_of<T>(), std::move(shape), std::as_bytes(std::span(values)));
  }
  static Tensor copy_of(DataType type, Shape shape, std::span<const std::byte> bytes);

  [[nodiscard]] DataType type() const noexcept { return type_; }
  [[nodiscard]] const Shape& shape() const noexcept { return shape_; }
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] std::size_t byte_size() const;
  [[nodiscard]] void* data() noexcept { return data_.get(); }
  [[nodiscard]] const void* data() const noexcept { return data_.get(); }

  /// The elements. Throws if T is not the tensor's type.
  template <typename T>
  [[nodiscard]] std::span<T> values() {
    require_type(data_type_of<T>());
    return {static_cast<T*>(data()), static_cast<std::size_t>(size())};
  }
  template <typename T>
  [[nodiscard]] std::span<const T> values() const {
    require_type(data_type_of<T>());
    return {static_cast<const T*>(data()), static_cast<std::size_t>(size())};
  }

  [[nodiscard]] Tensor clone() const;
  /// The same elements, shared, under another shape of equal size.
  [[nodiscard]] Tensor reshaped(Shape shape) const;

 private:
  void require_type(DataType wanted) const;

  DataType type_ = DataType::Unknown;
  Shape shape_;
  std::shared_ptr<void> data_;
};

/// Inputs or outputs of a model, by name.
using TensorMap = std::map<std::string, Tensor>;

/// What a model declares about a tensor.
struct TensorSpec {
  std::string name;
  DataType type = DataType::Unknown;
  bool has_rank = false;               ///< False if even the number of dimensions is unknown.
  Shape shape;                         ///< -1 where a dimension is dynamic.
  std::vector<std::string> dim_names;  ///< Empty, or one per dimension: a dynamic dimension's symbol, else "".
};

}  // namespace octile
