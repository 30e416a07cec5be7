#include "core/size.h"

#include <gtest/gtest.h>

#include <functional>
#include <random>

namespace octile {
namespace {

struct TwoVariables {
  std::shared_ptr<Assumptions> assumptions = std::make_shared<Assumptions>();
  Size a = Size::variable(0, 12, assumptions);
  Size b = Size::variable(1, 12, assumptions);
};

TEST(Size, IsEqualOnlyWhereItAlwaysIs) {
  const auto [assumptions, a, b] = TwoVariables();
  EXPECT_TRUE(a != b && a != 12);
  EXPECT_TRUE((a + b) * (a - b) == a * a - b * b);
  EXPECT_TRUE(64 * a * (a + b) / (4 * (b + a)) == 16 * a);
  EXPECT_TRUE((a - 1) / 2 + 1 == ceil_div(a, 2));
  EXPECT_TRUE(ceil_div(ceil_div(a, 2), 4) == ceil_div(a, 8));
  EXPECT_TRUE((6 * a + 3) / 4 == (3 * a + 1) / 2);
  EXPECT_TRUE(a / 2 * 2 != a && (a / 2 * 2).with(0, 2 * b) == 2 * b);
  EXPECT_TRUE(is_multiple(48 * a * b, 16 * b) && !is_multiple(a, 4));
}

TEST(Size, NotesWhatAComparisonAssumes) {
  const auto [assumptions, a, b] = TwoVariables();
  EXPECT_TRUE(smaller(12, a) == a && b < 2 * a);
  EXPECT_TRUE(assumptions->hold(Shape{12, 23}) && assumptions->hold(Shape{3, 1}));
  EXPECT_FALSE(assumptions->hold(Shape{13, 1}) || assumptions->hold(Shape{5, 10}));
  EXPECT_THROW(static_cast<void>(a.fixed()), MustBeFixed);
  EXPECT_FALSE((a * b).at(Shape{std::int64_t{1} << 40, std::int64_t{1} << 40}));
}

/// The same draws give the same expression, in integers or in sizes.
template <typename Number>
Number random_expression(std::mt19937& random, const std::vector<Number>& variables, int depth) {
  if (depth == 0) return random() % 3 == 0 ? Number(static_cast<int>(random() % 12) - 3) : variables[random() % 2];
  const Number left = random_expression(random, variables, depth - 1);
  const Number right = random_expression(random, variables, static_cast<int>(random() % depth));
  const Number divisor = random() % 4 == 0 ? right * right + 1 : Number(static_cast<int>(random() % 8) + 1);
  switch (random() % 7) {
    case 0: return left + right;
    case 1: return left - right;
    case 2: return left * right;
    case 3: return left % divisor;
    case 4: return std::max(left, right);
    default: return left / divisor;
  }
}

TEST(Size, AgreesWithIntegersWhereverItsAssumptionsHold) {
  int served = 0;
  for (std::uint32_t seed = 0; seed < 600; ++seed) {
    const auto [assumptions, a, b] = TwoVariables();
    std::mt19937 random(seed);
    const Size size = random_expression<Size>(random, {a, b}, 4);
    for (const Shape& variables : {Shape{12, 12}, {13, 11}, {7, 30}, {0, 5}, {31, 2}, {16, 17}}) {
      if (!assumptions->hold(variables)) continue;
      random.seed(seed);
      ASSERT_EQ(size.at(variables), random_expression(random, variables, 4)) << seed;
      ++served;
    }
  }
  EXPECT_GT(served, 1800);
}

}  // namespace
}  // namespace octile
