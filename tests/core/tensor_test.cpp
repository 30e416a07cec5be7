#include <gtest/gtest.h>

#include "core/tensors.h"
#include "support/fixtures.h"

namespace octile::testing {
namespace {

TEST(Tensor, CopiesShareElementsAndClonesDoNot) {
  Tensor original = Tensor::from<float>({2}, {1, 2});
  const Tensor shared = original.reshaped({1, 2});
  const Tensor clone = original.clone();
  original.values<float>()[0] = 5;
  EXPECT_EQ(to_floats(shared), (std::vector<float>{5, 2}));
  EXPECT_EQ(to_floats(clone), (std::vector<float>{1, 2}));
}

TEST(Tensor, RejectsWrongTypesAndImpossibleShapes) {
  EXPECT_TRUE(contains(error_of([] { (void)Tensor(DataType::Int8, {1}).values<float>(); }), "holds int8, not float32"));
  EXPECT_TRUE(contains(error_of([] { Tensor(DataType::Int8, {1LL << 40, 1LL << 40}); }), "too many elements"));
}

TEST(Cast, SaturatesIntegersAndRoundsHalves) {
  const Tensor values = Tensor::from<float>({4}, {-300, 1.9F, 2049, 1e9F});
  EXPECT_EQ(to_integers(cast(values, DataType::Int8)), (Shape{-128, 1, 127, 127}));
  EXPECT_EQ(to_floats(cast(values, DataType::Float16))[2], 2048);
}

TEST(Transposed, MovesAxes) {
  const Tensor result = transposed(Tensor::from<int>({2, 3}, {0, 1, 2, 3, 4, 5}), {1, 0});
  EXPECT_EQ(result.shape(), (Shape{3, 2}));
  EXPECT_EQ(to_integers(result), (Shape{0, 3, 1, 4, 2, 5}));
}

}  // namespace
}  // namespace octile::testing
