#include "core/size.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/hash.h"
#include "core/tensors.h"

namespace octile {

/// A variable, or a quotient that is rounded down.
struct Atom {
  int variable = -1;
  Size dividend;
  Size divisor;
  std::int64_t sample = 0;
  std::uint64_t hash = 0;
};
using Atoms = std::vector<std::shared_ptr<const Atom>>;

struct Term {
  std::int64_t coefficient = 0;
  Atoms atoms;  ///< In the order of their hashes.
};
using Terms = std::vector<Term>;

namespace {

constexpr double kTypicalVariable = 1024;

std::uint64_t hash_pair(std::uint64_t first, std::uint64_t second) {
  const std::array pair{first, second};
  return hash_bytes(std::as_bytes(std::span(pair)));
}

std::uint64_t hash_of(const std::shared_ptr<const Atom>& atom) { return atom->hash; }

/// Multiplying both terms by a third keeps their order, which long division needs.
bool comes_before(const Term& a, const Term& b) {
  if (a.atoms.size() != b.atoms.size()) return a.atoms.size() > b.atoms.size();
  return std::ranges::lexicographical_compare(a.atoms, b.atoms, {}, hash_of, hash_of);
}

// Only an absurd model overflows, and with fixed sizes the limits then refuse it.

std::int64_t checked_sum(std::int64_t a, std::int64_t b) {
  if (__builtin_add_overflow(a, b, &a)) throw MustBeFixed{};
  return a;
}

std::int64_t checked_product(std::int64_t a, std::int64_t b) {
  if (__builtin_mul_overflow(a, b, &a)) throw MustBeFixed{};
  return a;
}

}  // namespace

struct Polynomial {
  Terms terms;  ///< In order, none twice and none 0.
  std::uint64_t hash = 0;
  std::weak_ptr<Assumptions> assumptions;

  static Terms terms_of(const Size& size) {
    if (size.polynomial_) return size.polynomial_->terms;
    return size.sample_ == 0 ? Terms() : Terms{{size.sample_}};
  }

  /// At least one of them varies.
  static std::weak_ptr<Assumptions> assumptions_of(const Size& a, const Size& b) {
    return (a.polynomial_ ? a : b).polynomial_->assumptions;
  }

  static Size sum_of(Terms terms, std::weak_ptr<Assumptions> assumptions) {
    std::ranges::sort(terms, comes_before);
    Polynomial sum{.assumptions = std::move(assumptions)};
    for (Term& term : terms) {
      if (sum.terms.empty() || comes_before(sum.terms.back(), term)) {
        sum.terms.push_back(std::move(term));
      } else {
        sum.terms.back().coefficient = checked_sum(sum.terms.back().coefficient, term.coefficient);
      }
    }
    std::erase_if(sum.terms, [](const Term& term) { return term.coefficient == 0; });
    Size size;
    for (const Term& term : sum.terms) {
      std::int64_t value = term.coefficient;
      sum.hash = hash_pair(sum.hash, term.coefficient);
      for (const auto& atom : term.atoms) {
        value = checked_product(value, atom->sample);
        sum.hash = hash_pair(sum.hash, atom->hash);
      }
      size.sample_ = checked_sum(size.sample_, value);
    }
    if (!sum.terms.empty() && !sum.terms[0].atoms.empty())
      size.polynomial_ = std::make_shared<Polynomial>(std::move(sum));
    return size;
  }

  static Size of_atom(Atom atom, std::weak_ptr<Assumptions> assumptions) {
    return sum_of({{1, {std::make_shared<const Atom>(std::move(atom))}}}, std::move(assumptions));
  }

  /// Long division. Nothing if it leaves a remainder.
  static std::optional<Size> even_quotient(Size rest, const Size& divisor) {
    if (divisor == 0) return std::nullopt;
    const auto assumptions = assumptions_of(rest, divisor);
    const Term first = terms_of(divisor)[0];
    Size quotient;
    while (rest != 0) {
      const Term next = terms_of(rest)[0];
      if (next.coefficient % first.coefficient != 0) return std::nullopt;
      Term part{next.coefficient / first.coefficient};
      std::ranges::set_difference(next.atoms, first.atoms, std::back_inserter(part.atoms), {}, hash_of, hash_of);
      if (part.atoms.size() + first.atoms.size() != next.atoms.size()) return std::nullopt;
      const Size step = sum_of({part}, assumptions);
      quotient += step;
      rest -= step * divisor;
    }
    return quotient;
  }

  static Size quotient_atom(const Size& dividend, const Size& divisor) {
    return of_atom(
        {-1, dividend, divisor, dividend.sample_ / divisor.sample_, hash_pair(dividend.hash(), divisor.hash())},
        assumptions_of(dividend, divisor));
  }

  /// Rounded down, in one form for all the ways to reach it: what divides evenly is taken out, the rest is in lowest
  /// terms, and a quotient of a quotient becomes one.
  static Size quotient_by_number(const Size& dividend, std::int64_t divisor) {
    const auto assumptions = dividend.polynomial_->assumptions;
    Terms whole = dividend.polynomial_->terms;
    Terms left = whole;
    std::int64_t common = divisor;
    for (std::size_t i = 0; i < whole.size(); ++i) {
      left[i].coefficient = (whole[i].coefficient % divisor + divisor) % divisor;
      whole[i].coefficient = (whole[i].coefficient - left[i].coefficient) / divisor;
      if (!left[i].atoms.empty()) common = std::gcd(common, left[i].coefficient);
    }
    for (Term& term : left) term.coefficient /= common;
    divisor /= common;
    const Size rest = sum_of(left, assumptions);
    Size quotient = sum_of(whole, assumptions);
    if (rest.is_fixed()) return quotient;
    const Term& first = rest.polynomial_->terms[0];
    const Atom& inner = *first.atoms[0];
    if (const Size addend = rest - sum_of({{1, {first.atoms[0]}}}, assumptions);
        inner.variable < 0 && inner.divisor.is_fixed() && addend.is_fixed()) {
      return quotient + (inner.dividend + addend * inner.divisor) / (inner.divisor * divisor);
    }
    return quotient + quotient_atom(rest, divisor);
  }
};

Size Size::variable(int index, std::int64_t sample, const std::shared_ptr<Assumptions>& assumptions) {
  return Polynomial::of_atom({.variable = index, .sample = sample, .hash = hash_pair(index, 0)}, assumptions);
}

std::int64_t Size::fixed() const {
  if (polynomial_) throw MustBeFixed{{*this}};
  return sample_;
}

double Size::typical() const {
  if (!polynomial_) return static_cast<double>(sample_);
  double sum = 0;
  for (const Term& term : polynomial_->terms) {
    auto product = static_cast<double>(term.coefficient);
    for (const auto& atom : term.atoms)
      product *=
          atom->variable >= 0 ? kTypicalVariable : std::floor(atom->dividend.typical() / atom->divisor.typical());
    sum += product;
  }
  return sum;
}

std::optional<std::int64_t> Size::at(Variables variables) const {
  if (!polynomial_) return sample_;
  const auto value_of = [&](const Atom& atom) -> std::optional<std::int64_t> {
    if (atom.variable >= 0) return variables[atom.variable];
    const std::optional<std::int64_t> dividend = atom.dividend.at(variables);
    const std::int64_t divisor = atom.divisor.at(variables).value_or(0);
    return dividend && divisor > 0 ? std::optional(*dividend / divisor) : std::nullopt;
  };
  std::int64_t sum = 0;
  for (const Term& term : polynomial_->terms) {
    std::int64_t product = term.coefficient;
    for (const auto& atom : term.atoms) {
      const std::optional<std::int64_t> factor = value_of(*atom);
      if (!factor || __builtin_mul_overflow(product, *factor, &product)) return std::nullopt;
    }
    if (__builtin_add_overflow(sum, product, &sum)) return std::nullopt;
  }
  return sum;
}

std::uint64_t Size::hash() const { return polynomial_ ? polynomial_->hash : static_cast<std::uint64_t>(sample_); }

std::set<int> Size::variables() const {
  std::set<int> all;
  for (const Term& term : Polynomial::terms_of(*this)) {
    for (const auto& atom : term.atoms) {
      if (atom->variable >= 0) all.insert(atom->variable);
      all.merge(atom->dividend.variables());
      all.merge(atom->divisor.variables());
    }
  }
  return all;
}

std::optional<std::pair<Size, Size>> Size::uneven_quotient() const {
  for (const Term& term : Polynomial::terms_of(*this)) {
    for (const auto& atom : term.atoms) {
      if (atom->variable < 0) return std::pair(atom->dividend, atom->divisor);
    }
  }
  return std::nullopt;
}

Size Size::with(int variable, const Size& replacement) const {
  Size sum;
  for (const Term& term : Polynomial::terms_of(*this)) {
    Size product = term.coefficient;
    for (const auto& atom : term.atoms) {
      if (atom->variable < 0) {
        product *= atom->dividend.with(variable, replacement) / atom->divisor.with(variable, replacement);
      } else {
        product *= atom->variable == variable ? replacement : Polynomial::of_atom(*atom, polynomial_->assumptions);
      }
    }
    sum += product;
  }
  return sum;
}

Size operator+(const Size& a, const Size& b) {
  if (a.is_fixed() && b.is_fixed()) return static_cast<std::uint64_t>(a.sample_) + b.sample_;
  Terms terms = Polynomial::terms_of(a);
  std::ranges::move(Polynomial::terms_of(b), std::back_inserter(terms));
  return Polynomial::sum_of(std::move(terms), Polynomial::assumptions_of(a, b));
}

Size operator*(const Size& a, const Size& b) {
  if (a.is_fixed() && b.is_fixed()) return static_cast<std::uint64_t>(a.sample_) * b.sample_;
  if (a == 1 || b == 1) return a == 1 ? b : a;
  Terms terms;
  for (const Terms right = Polynomial::terms_of(b); const Term& first : Polynomial::terms_of(a)) {
    for (const Term& second : right) {
      Term& product = terms.emplace_back(checked_product(first.coefficient, second.coefficient));
      std::ranges::merge(first.atoms, second.atoms, std::back_inserter(product.atoms), {}, hash_of, hash_of);
    }
  }
  return Polynomial::sum_of(std::move(terms), Polynomial::assumptions_of(a, b));
}

Size operator/(const Size& a, const Size& b) {
  if (b == -1) return -a;
  if (a.is_fixed() && b.is_fixed()) return a.sample_ / b.sample_;
  if (b.sample_ == 0) throw MustBeFixed{{a, b}};
  if (b < 0) return -(a / -b);
  if (b < 1) throw MustBeFixed{{b}};
  if (const std::optional<Size> quotient = Polynomial::even_quotient(a, b)) return *quotient;
  if (a < 0) return -(-a / b);
  return b.is_fixed() ? Polynomial::quotient_by_number(a, b.sample_) : Polynomial::quotient_atom(a, b);
}

bool operator<(const Size& a, const Size& b) {
  const bool less = a.sample_ < b.sample_;
  if (a.is_fixed() && b.is_fixed()) return less;
  if (const std::shared_ptr<Assumptions> assumptions = Polynomial::assumptions_of(a, b).lock())
    assumptions->assume_not_negative(less ? b - a - 1 : a - b);
  return less;
}

Size element_count(const Sizes& shape) {
  return std::accumulate(shape.begin(), shape.end(), Size(1), std::multiplies{});
}

Sizes dense_strides(const Sizes& shape) {
  Sizes strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

std::string shape_text(const Sizes& shape) { return shape_text(sample_shape(shape)); }

void Assumptions::assume_not_negative(const Size& size) {
  if (!size.is_fixed() && hashes_.insert(size.hash()).second) not_negative_.push_back(size);
}

bool Assumptions::hold(Variables variables) const {
  return std::ranges::all_of(not_negative_, [&](const Size& size) { return size.at(variables).value_or(-1) >= 0; });
}

bool is_multiple(const Size& value, const Size& divisor) {
  if (value.is_fixed() && divisor.is_fixed()) return divisor != 0 && value % divisor == 0;
  return Polynomial::even_quotient(value, divisor).has_value();
}

Size smaller(const Size& a, const Size& b) { return a.is_fixed() ? std::min(b, a) : std::min(a, b); }
Size larger(const Size& a, const Size& b) { return a.is_fixed() ? std::max(b, a) : std::max(a, b); }

bool is_fixed(const Sizes& sizes) { return std::ranges::all_of(sizes, &Size::is_fixed); }

Shape fixed_shape(const Sizes& sizes) {
  if (!is_fixed(sizes)) throw MustBeFixed{sizes};
  return sample_shape(sizes);
}

Shape sample_shape(const Sizes& sizes) {
  Shape shape(sizes.size());
  std::ranges::transform(sizes, shape.begin(), &Size::sample);
  return shape;
}

Shape shape_at(const Sizes& sizes, Variables variables) {
  Shape shape(sizes.size());
  std::ranges::transform(sizes, shape.begin(), [&](const Size& size) { return size.at(variables).value(); });
  return shape;
}

}  // namespace octile
