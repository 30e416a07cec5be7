#include "engine/cuda/plan/driver.h"

#include <gtest/gtest.h>

#include "support/fixtures.h"

namespace octile::cuda {
namespace {

using testing::contains;

TEST(CudaDriver, GetsOnlyTheLaunchAttributesThatItKnows) {
  EXPECT_FALSE(launch_hints({.driver = 12020}).early_start);
  EXPECT_TRUE(launch_hints({.driver = 12040}).early_start);
  EXPECT_FALSE(launch_hints({.driver = 12040}).carveout);
  EXPECT_TRUE(launch_hints({.driver = 13000}).carveout);
  EXPECT_FALSE(launch_hints({.overlaps = false}).early_start);
}

TEST(CudaDriver, IsNamedWithTheOneThatIsNeeded) {
  const std::string advice = old_driver_advice(12040, 13000);
  EXPECT_TRUE(contains(advice, "supports CUDA 12.4") && contains(advice, "580") && contains(advice, "or build"))
      << advice;
  const std::string older = old_driver_advice(11080, 12080);
  EXPECT_TRUE(contains(older, "525") && !contains(older, "or build")) << older;
}

}  // namespace
}  // namespace octile::cuda
