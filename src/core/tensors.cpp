#include "core/tensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/error.h"

namespace octile {
namespace {

struct Half {
  std::uint16_t bits;
};
struct BrainFloat {
  std::uint16_t bits;
};
/// With its bits moved up by 7, it is the half of a 256th of its value. Seven ones are NaN.
struct Float8 {
  std::uint8_t bits;
};
/// Not a bool, because a file may hold any byte in its place.
struct Truth {
  std::uint8_t byte;
};

/// Calls `visitor` with a value of the C++ type that stores `type`.
template <typename Visitor>
void visit_type(DataType type, Visitor visitor) {
  switch (type) {
    case DataType::Float32: return visitor(float{});
    case DataType::Float64: return visitor(double{});
    case DataType::Float16: return visitor(Half{});
    case DataType::BFloat16: return visitor(BrainFloat{});
    case DataType::Float8E4M3: return visitor(Float8{});
    case DataType::Bool: return visitor(Truth{});
    case DataType::Int8: return visitor(std::int8_t{});
    case DataType::UInt8: return visitor(std::uint8_t{});
    case DataType::Int16: return visitor(std::int16_t{});
    case DataType::UInt16: return visitor(std::uint16_t{});
    case DataType::Int32: return visitor(std::int32_t{});
    case DataType::UInt32: return visitor(std::uint32_t{});
    case DataType::Int64: return visitor(std::int64_t{});
    case DataType::UInt64: return visitor(std::uint64_t{});
    default: fail_input("Cannot convert {} elements to or from numbers. Use a numeric type.", type_name(type));
  }
}

template <typename To, typename From>
To convert(From value) {
  if constexpr (std::is_same_v<From, Half>) {
    return convert<To>(half_to_float(value.bits));
  } else if constexpr (std::is_same_v<From, BrainFloat>) {
    return convert<To>(std::bit_cast<float>(std::uint32_t{value.bits} << 16));
  } else if constexpr (std::is_same_v<From, Float8>) {
    const int magnitude = value.bits & 0x7f;
    const float real = magnitude == 0x7f ? NAN : 256 * half_to_float(static_cast<std::uint16_t>(magnitude << 7));
    return convert<To>(value.bits > 0x7f ? -real : real);
  } else if constexpr (std::is_same_v<From, Truth>) {
    return convert<To>(value.byte != 0);
  } else if constexpr (std::is_same_v<To, Truth>) {
    return {value != 0};
  } else if constexpr (std::is_same_v<To, Half>) {
    return {float_to_half(static_cast<float>(value))};
  } else if constexpr (std::is_same_v<To, Float8>) {
    const float real = round_to_float8(static_cast<float>(value));
    const int half = float_to_half(real / 256);
    return {static_cast<std::uint8_t>(std::isnan(real) ? 0x7f : (half >> 8 & 0x80) | (half >> 7 & 0x7f))};
  } else if constexpr (std::is_same_v<To, BrainFloat>) {
    const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
    if (std::isnan(static_cast<float>(value))) return {0x7fc0};
    return {static_cast<std::uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16)};
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    if (std::isnan(value)) return 0;
    if (value >= static_cast<From>(std::numeric_limits<To>::max())) return std::numeric_limits<To>::max();
    return static_cast<To>(std::max(value, static_cast<From>(std::numeric_limits<To>::lowest())));
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace

int element_bits(DataType type) {
  // By ONNX number: 14 and 15 are complex, 17 to 20 and 24 are 8-bit floats, 21 to 23 are 4-bit, 25 and 26 are 2-bit.
  static constexpr std::array kBits{0,  32,  8,  8, 16, 16, 32, 64, 0, 8, 16, 64, 32, 64,
                                    64, 128, 16, 8, 8,  8,  8,  4,  4, 4, 8,  2,  2};
  const auto index = static_cast<std::size_t>(type);
  return index < kBits.size() ? kBits[index] : 0;
}

std::string type_name(DataType type) {
  static constexpr std::array kNames{"unknown", "float32", "uint8",     "int8",       "uint16",   "int16",
                                     "int32",   "int64",   "string",    "bool",       "float16",  "float64",
                                     "uint32",  "uint64",  "complex64", "complex128", "bfloat16", "float8e4m3fn"};
  const auto index = static_cast<std::size_t>(type);
  return index < kNames.size() ? kNames[index] : formatted("ONNX type {}", index);
}

bool is_float(DataType type) {
  return type == DataType::Float32 || type == DataType::Float16 || type == DataType::Float64 ||
         type == DataType::BFloat16;
}

std::int64_t element_count(const Shape& shape) {
  constexpr std::int64_t kLimit = std::int64_t{1} << 48;  // Leaves room to count bits.
  std::int64_t count = 1;
  for (const std::int64_t dimension : shape) {
    if (dimension < 0 || __builtin_mul_overflow(count, dimension, &count) || count > kLimit) {
      fail_input("The shape {} has a negative dimension or too many elements. Check the file it came from.",
                 shape_text(shape));
    }
  }
  return count;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

std::string shape_text(const Shape& shape) {
  if (shape.empty()) return "scalar";
  std::string text;
  for (const std::int64_t dimension : shape) {
    if (!text.empty()) text += 'x';
    text += dimension == -1 ? "?" : std::to_string(dimension);
  }
  return text;
}

bool is_static(const TensorSpec& spec) {
  return spec.has_rank && std::ranges::all_of(spec.shape, [](std::int64_t dimension) { return dimension >= 0; });
}

float half_to_float(std::uint16_t bits) { return static_cast<float>(std::bit_cast<_Float16>(bits)); }

std::uint16_t float_to_half(float value) { return std::bit_cast<std::uint16_t>(static_cast<_Float16>(value)); }

float round_to_float8(float value) {
  const float magnitude = std::min(std::abs(value), kLargestFloat8);
  const float power = std::bit_cast<float>(std::bit_cast<std::uint32_t>(magnitude) & 0x7f800000);
  const float shift = std::max(power, 0x1p-6F) * 0x1p20F;  // The sum has three bits left below `power`.
  return std::copysign((magnitude + shift) - shift, value);
}

Tensor cast(const Tensor& tensor, DataType type) {
  if (tensor.type() == type) return tensor;
  Tensor result(type, tensor.shape());
  visit_type(tensor.type(), [&]<typename From>(From) {
    visit_type(type, [&]<typename To>(To) {
      const auto* source = static_cast<const From*>(tensor.data());
      std::transform(source, source + tensor.size(), static_cast<To*>(result.data()),
                     [](From value) { return convert<To>(value); });
    });
  });
  return result;
}

std::vector<float> to_floats(const Tensor& tensor) {
  const Tensor converted = cast(tensor, DataType::Float32);
  const auto values = converted.values<float>();
  return {values.begin(), values.end()};
}

std::vector<std::int64_t> to_integers(const Tensor& tensor) {
  const Tensor converted = cast(tensor, DataType::Int64);
  const auto values = converted.values<std::int64_t>();
  return {values.begin(), values.end()};
}

namespace {

/// In tiles, since a matrix of weights may take gigabytes.
template <std::size_t Width>
Tensor transposed_matrix(const Tensor& matrix) {
  // Rows that are a power of two apart share a set of the cache, which holds so many.
  constexpr std::int64_t kSide = 8;
  const std::int64_t rows = matrix.shape()[0];
  const std::int64_t columns = matrix.shape()[1];
  Tensor result(matrix.type(), {columns, rows});
  const auto* from = static_cast<const std::byte*>(matrix.data());
  auto* to = static_cast<std::byte*>(result.data());
  for (std::int64_t left = 0; left < columns; left += kSide * kSide) {
    for (std::int64_t top = 0; top < rows; top += kSide) {
      const std::int64_t bottom = std::min(top + kSide, rows);
      for (std::int64_t x = left; x < std::min(left + kSide * kSide, columns); ++x) {
        for (std::int64_t y = top; y < bottom; ++y)
          std::memcpy(to + (x * rows + y) * Width, from + (y * columns + x) * Width, Width);
      }
    }
  }
  return result;
}

}  // namespace

Tensor transposed(const Tensor& tensor, const std::vector<std::int64_t>& order) {
  const std::int64_t width = element_size(tensor.type());
  if (tensor.shape().size() == 2 && order == Shape{1, 0} && (width == 1 || width == 4))
    return width == 1 ? transposed_matrix<1>(tensor) : transposed_matrix<4>(tensor);
  const Shape source_strides = dense_strides(tensor.shape());
  Shape shape;
  Shape strides;
  for (const std::int64_t axis : order) {
    shape.push_back(tensor.shape().at(axis));
    strides.push_back(source_strides.at(axis));
  }
  Tensor result(tensor.type(), shape);
  const std::int64_t count = result.size();
  const auto* source = static_cast<const std::byte*>(tensor.data());
  auto* target = static_cast<std::byte*>(result.data());
  Shape index(shape.size(), 0);
  std::int64_t offset = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    std::copy_n(source + offset * width, width, target + i * width);
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      offset += strides[axis];
      if (++index[axis] < shape[axis]) break;
      offset -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
  return result;
}

}  // namespace octile
