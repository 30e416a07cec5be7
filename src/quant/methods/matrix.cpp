#include "quant/methods/matrix.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace octile {
namespace {

Model product_model(const char* transposed) {
  const auto spec = [](const char* name) { return TensorSpec{.name = name, .type = DataType::Float32}; };
  Node product{.name = "product", .op = "Gemm", .inputs = {"a", "b"}, .outputs = {"c"}};
  product.attributes[transposed] = std::int64_t{1};
  return {.graph = {.name = "product", .nodes = {product}, .inputs = {spec("a"), spec("b")}, .outputs = {spec("c")}},
          .opsets = {{"", 13}},
          .ir_version = 8};
}

Matrix product(const OrtSession& session, const Matrix& a, const Matrix& b) {
  return Matrix(session.run({{"a", a.tensor()}, {"b", b.tensor()}}).at("c"));
}

}  // namespace

Matrix Matrix::block(std::int64_t row, std::int64_t column, std::int64_t rows, std::int64_t columns) const {
  Matrix part(rows, columns);
  for (std::int64_t i = 0; i < rows; ++i) std::copy_n((*this)[row + i] + column, columns, part[i]);
  return part;
}

void Matrix::add(std::int64_t row, std::int64_t column, const Matrix& other, float factor) const {
  for (std::int64_t i = 0; i < other.rows(); ++i) {
    float* to = (*this)[row + i] + column;
    const float* from = other[i];
    for (std::int64_t j = 0; j < other.columns(); ++j) to[j] += factor * from[j];
  }
}

Algebra::Algebra(int threads)
    : by_columns_(product_model("transA"), {.threads = threads}),
      by_rows_(product_model("transB"), {.threads = threads}) {}

Matrix Algebra::by_columns(const Matrix& a, const Matrix& b) const { return product(by_columns_, a, b); }
Matrix Algebra::by_rows(const Matrix& a, const Matrix& b) const { return product(by_rows_, a, b); }

void Algebra::add_gram(const Matrix& sum, const Matrix& x) const {
  constexpr std::int64_t kBand = 768;
  for (std::int64_t first = 0; first < x.columns(); first += kBand) {
    const std::int64_t width = std::min(kBand, x.columns() - first);
    sum.add(first, 0, by_columns(x.block(0, first, x.rows(), width), x.block(0, 0, x.rows(), first + width)));
  }
}

void Algebra::factor(const Matrix& panel, float smallest_pivot) const {
  constexpr std::int64_t kBand = 64;
  for (std::int64_t first = 0; first < panel.columns(); first += kBand) {
    const std::int64_t width = std::min(kBand, panel.columns() - first);
    if (first > 0) {
      const Matrix done = panel.block(first, 0, panel.rows() - first, first);
      panel.add(first, first, by_rows(done, done.block(0, 0, width, first)), -1);
    }
    for (std::int64_t i = first; i < panel.rows(); ++i) {
      float* row = panel[i] + first;
      for (std::int64_t j = 0; j < std::min(width, i - first + 1); ++j) {
        const float* pivot_row = panel[first + j] + first;
        const float rest = row[j] - std::inner_product(row, row + j, pivot_row, 0.0F);
        row[j] = i == first + j ? std::sqrt(std::max(rest, smallest_pivot)) : rest / pivot_row[j];
      }
    }
  }
}

}  // namespace octile
