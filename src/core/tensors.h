#pragma once

// Shape arithmetic and element conversions.

#include <cstdint>
#include <string>
#include <vector>

#include "octile/tensor.h"

namespace octile {

constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// Bits in one element, also for the packed ONNX types that DataType does not name; 0 for strings and unknown types.
int element_bits(DataType type);
/// Whole bytes in one element.
inline std::int64_t element_size(DataType type) { return element_bits(type) / 8; }
std::string type_name(DataType type);
/// Of 16 bits or more. FP8 values are levels of a grid, as 8-bit integers are.
bool is_float(DataType type);
inline bool is_8bit(DataType type) { return type == DataType::Int8 || type == DataType::UInt8; }
inline bool has_levels(DataType type) { return is_8bit(type) || type == DataType::Float8E4M3; }
inline bool is_wide_integer(DataType type) { return type == DataType::Int32 || type == DataType::Int64; }

/// The product of the dimensions. Throws if one is negative or the product overflows.
std::int64_t element_count(const Shape& shape);
/// Row-major strides, in elements.
Shape dense_strides(const Shape& shape);
/// "1x3x224x224", with "?" for a dynamic dimension and "scalar" for rank 0.
std::string shape_text(const Shape& shape);
/// Whether the rank and every dimension are known.
bool is_static(const TensorSpec& spec);

float half_to_float(std::uint16_t bits);
/// Rounds to nearest even; overflows to infinity.
std::uint16_t float_to_half(float value);

constexpr float kLargestFloat8 = 448;
/// The nearest E4M3 number, ties to even. It saturates.
float round_to_float8(float value);

/// Converts between numeric types; floats are truncated and saturated on the way to integers, and saturated on the way
/// to FP8. Shares the elements if the type is unchanged.
Tensor cast(const Tensor& tensor, DataType type);
std::vector<float> to_floats(const Tensor& tensor);
std::vector<std::int64_t> to_integers(const Tensor& tensor);

/// `tensor` with axis i taken from its axis `order[i]`.
Tensor transposed(const Tensor& tensor, const std::vector<std::int64_t>& order);

}  // namespace octile
