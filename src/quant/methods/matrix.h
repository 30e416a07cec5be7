#pragma once

// The dense algebra of closed-form rounding. Products run in ONNX Runtime.

#include <cstdint>
#include <span>

#include "engine/ort/ort_session.h"

namespace octile {

/// Row-major floats. Copies share their elements.
class Matrix {
 public:
  Matrix() = default;
  Matrix(std::int64_t rows, std::int64_t columns) : Matrix(Tensor(DataType::Float32, {rows, columns})) {}
  explicit Matrix(Tensor tensor)
      : tensor_(std::move(tensor)),
        data_(tensor_.values<float>().data()),
        rows_(tensor_.shape()[0]),
        columns_(tensor_.shape()[1]) {}

  [[nodiscard]] const Tensor& tensor() const { return tensor_; }
  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] std::int64_t columns() const { return columns_; }
  [[nodiscard]] float* operator[](std::int64_t row) const { return data_ + row * columns_; }

  /// A copy of so many rows and columns from this corner.
  [[nodiscard]] Matrix block(std::int64_t row, std::int64_t column, std::int64_t rows, std::int64_t columns) const;
  /// Adds `factor` times `other` to the block with this corner.
  void add(std::int64_t row, std::int64_t column, const Matrix& other, float factor = 1) const;

 private:
  Tensor tensor_;
  float* data_ = nullptr;
  std::int64_t rows_ = 0;
  std::int64_t columns_ = 0;
};

class Algebra {
 public:
  explicit Algebra(int threads);

  /// aᵀ b.
  [[nodiscard]] Matrix by_columns(const Matrix& a, const Matrix& b) const;
  /// a bᵀ.
  [[nodiscard]] Matrix by_rows(const Matrix& a, const Matrix& b) const;

  /// Adds xᵀ x to at least the lower triangle of `sum`.
  void add_gram(const Matrix& sum, const Matrix& x) const;

  /// Replaces the lower triangle of the square A at the top of `panel` by L, where A = L Lᵀ, and each further row r by
  /// L⁻¹ r. No pivot falls below `smallest_pivot`, which rounding errors could otherwise bring about.
  void factor(const Matrix& panel, float smallest_pivot) const;

 private:
  OrtSession by_columns_;
  OrtSession by_rows_;
};

}  // namespace octile
