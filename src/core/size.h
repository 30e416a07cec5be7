#pragma once

// Sizes as expressions of a model's input dimensions, so that one compilation serves many shapes.
//
// A Size is a polynomial in variables and in quotients that do not come out even. It carries the value that it has for
// the sample, which is the shape that is being compiled.
//
// Equal    `a == b` only if they are equal for every value of the variables. Sizes that meet by chance count as
//          different, which can cost an optimization but never a result.
// Order    `a < b` answers for the sample, and notes the answer in the variables' Assumptions. What was compiled serves
//          the shapes for which all of them hold. A choice that only affects speed should compare `typical()`.

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "octile/tensor.h"

namespace octile {

class Assumptions;
class Size;
struct Polynomial;

using Sizes = std::vector<Size>;
/// The value of each variable.
using Variables = std::span<const std::int64_t>;

class Size {
 public:
  Size() = default;
  template <std::integral Number>
  Size(Number number) : sample_(number) {}  // NOLINT(google-explicit-constructor): it stands in for an integer.
  static Size variable(int index, std::int64_t sample, const std::shared_ptr<Assumptions>& assumptions);

  [[nodiscard]] bool is_fixed() const { return !polynomial_; }
  [[nodiscard]] std::int64_t sample() const { return sample_; }
  /// Throws MustBeFixed unless it is.
  [[nodiscard]] std::int64_t fixed() const;
  /// Its value if all variables were large, whatever the sample.
  [[nodiscard]] double typical() const;
  /// Nothing if the arithmetic overflows.
  [[nodiscard]] std::optional<std::int64_t> at(Variables variables) const;
  [[nodiscard]] std::uint64_t hash() const;
  /// For messages: the sample's value.
  [[nodiscard]] std::string text() const { return std::to_string(sample_); }

  [[nodiscard]] std::set<int> variables() const;
  /// The dividend and the divisor of a quotient in it that does not come out even, if it has one.
  [[nodiscard]] std::optional<std::pair<Size, Size>> uneven_quotient() const;
  [[nodiscard]] Size with(int variable, const Size& replacement) const;

  friend Size operator+(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  /// Rounds towards zero.
  friend Size operator/(const Size& a, const Size& b);
  friend Size operator-(const Size& a) { return a * -1; }
  friend Size operator-(const Size& a, const Size& b) { return a + -b; }
  friend Size operator%(const Size& a, const Size& b) { return a - a / b * b; }
  Size& operator+=(const Size& other) { return *this = *this + other; }
  Size& operator-=(const Size& other) { return *this = *this - other; }
  Size& operator*=(const Size& other) { return *this = *this * other; }
  Size& operator/=(const Size& other) { return *this = *this / other; }

  friend bool operator==(const Size& a, const Size& b) {
    return a.sample_ == b.sample_ && (a.polynomial_ == b.polynomial_ || a.hash() == b.hash());
  }
  friend bool operator<(const Size& a, const Size& b);
  friend bool operator>(const Size& a, const Size& b) { return b < a; }
  friend bool operator<=(const Size& a, const Size& b) { return !(b < a); }
  friend bool operator>=(const Size& a, const Size& b) { return !(a < b); }

  // As in tensors.h. They are friends so that only a Size calls for them.
  friend Size ceil_div(const Size& value, const Size& divisor) { return (value + divisor - 1) / divisor; }
  friend Size round_up(const Size& value, const Size& multiple) { return ceil_div(value, multiple) * multiple; }
  friend Size element_count(const Sizes& shape);
  friend Sizes dense_strides(const Sizes& shape);
  friend std::string shape_text(const Sizes& shape);

 private:
  friend Polynomial;

  std::int64_t sample_ = 0;
  std::shared_ptr<const Polynomial> polynomial_;
};

/// What the comparisons of some variables' sizes have taken for granted.
class Assumptions {
 public:
  void assume_not_negative(const Size& size);
  [[nodiscard]] bool hold(Variables variables) const;

 private:
  Sizes not_negative_;
  std::unordered_set<std::uint64_t> hashes_;
};

/// Thrown where only numbers will do. Whoever made the variables starts again with those of `sizes` fixed, or with all
/// fixed if these have none.
struct MustBeFixed {
  Sizes sizes;
};

/// Whether `value` is a multiple of `divisor` for every value of the variables.
bool is_multiple(const Size& value, const Size& divisor);
/// In a tie these take the one that varies, so that a sample at a limit still stands for the sizes within it.
Size smaller(const Size& a, const Size& b);
Size larger(const Size& a, const Size& b);

inline Sizes sizes_of(const Shape& shape) { return {shape.begin(), shape.end()}; }
bool is_fixed(const Sizes& sizes);
/// Throws MustBeFixed unless they are.
Shape fixed_shape(const Sizes& sizes);
Shape sample_shape(const Sizes& sizes);
/// For variables under which the sizes' Assumptions hold.
Shape shape_at(const Sizes& sizes, Variables variables);

}  // namespace octile
