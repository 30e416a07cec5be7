// Keeps the fuzz targets working in every build: a seed that is refused would leave the fuzzer at the reader's door.

#include <gtest/gtest.h>

#include "fuzz/targets/targets.h"
#include "support/fixtures.h"

namespace octile::fuzz {
namespace {

class Target : public ::testing::TestWithParam<std::size_t> {
 protected:
  const FuzzTarget& target = fuzz_targets()[GetParam()];
  testing::ScratchFolder folder;
  Seeds seeds = target.seeds(folder.path());
};

TEST_P(Target, TakesEverySeed) {
  ASSERT_FALSE(seeds.empty());
  for (std::size_t i = 0; i < seeds.size(); ++i) {
    EXPECT_EQ(refusal(target, seeds[i], folder.path()).value_or(""), "") << "seed " << i;
  }
}

TEST_P(Target, TakesOrRefusesASeedThatIsCutOrChanged) {
  constexpr std::uint32_t kTrials = 12;
  int refused = 0;
  for (const std::string& seed : seeds) {
    for (std::uint32_t trial = 1; trial < kTrials; ++trial) {
      const std::optional<std::string> changed = target.mutate ? target.mutate(seed, trial) : std::nullopt;
      refused +=
          refusal(target, changed.value_or(seed.substr(0, seed.size() * trial / kTrials)), folder.path()) ? 1 : 0;
    }
  }
  EXPECT_GT(refused, 0);
}

INSTANTIATE_TEST_SUITE_P(Fuzz, Target, ::testing::Range<std::size_t>(0, fuzz_targets().size()),
                         [](const auto& test) { return std::string(fuzz_targets()[test.param].name); });

}  // namespace
}  // namespace octile::fuzz
