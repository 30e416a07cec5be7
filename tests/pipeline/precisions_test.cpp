// Which nodes go to float, given their measured harm and their cost.

#include "pipeline/quantize/precisions.h"

#include <gtest/gtest.h>

#include <set>

namespace octile::testing {
namespace {

using Names = std::set<std::string>;

Sensitivity layer(const std::string& name, double harm, double share) {
  return {.node = name, .harm = harm, .multiply_adds = share, .elements = share};
}

Names chosen_from(const std::vector<Sensitivity>& ranking, double start_db) {
  Names names;
  for (const Sensitivity& node : worthwhile_part(ranking, start_db)) names.insert(node.node);
  return names;
}

TEST(FloatNodes, DoubtAboutAGoodOutputDoesNotCostALargeLayer) {
  const std::vector<Sensitivity> ranking{layer("large", 0.8, 0.4), layer("rest", 0.2, 0.6)};
  EXPECT_TRUE(chosen_from(ranking, 23).contains("large"));
  EXPECT_EQ(chosen_from(ranking, 27), Names{});
}

TEST(FloatNodes, UnderHalfOfTheErrorIsWorthSomeSpeedOnlyForADoubtfulOutput) {
  const std::vector ranking{layer("small", 0.4, 0.05), layer("one", 0.3, 0.5), layer("other", 0.3, 0.45)};
  EXPECT_EQ(chosen_from(ranking, 21), Names{"small"});
  EXPECT_EQ(chosen_from(ranking, 23), Names{});
}

TEST(FloatNodes, ADominantLayerLeavesTheUsualShareToTheOthers) {
  std::vector ranking{layer("dominant", 0.7, 0.3), layer("small", 0.12, 0.05), layer("tiny", 0.05, 0.01)};
  for (const char* name : {"one", "other", "third"}) ranking.push_back(layer(name, 0.13 / 3, 0.64 / 3));
  EXPECT_EQ(chosen_from(ranking, 15), (Names{"dominant", "small", "tiny"}));
}

TEST(FloatNodes, TwoLargeLayersThatShareTheErrorAreChosenInEitherOrder) {
  const Sensitivity lesser = layer("lesser", 0.41, 0.25);
  const Sensitivity greater = layer("greater", 0.58, 0.4);
  const Sensitivity rest = layer("rest", 0.01, 0.35);
  EXPECT_EQ(chosen_from({greater, lesser, rest}, 15), (Names{"greater", "lesser"}));
  EXPECT_EQ(chosen_from({lesser, greater, rest}, 15), (Names{"greater", "lesser"}));
}

TEST(FloatNodes, ALayerThatWasPassedOverIsNotChosenOnceEnoughIsPromised) {
  const std::vector ranking{layer("lesser", 0.004, 0.25), layer("greater", 0.995, 0.4), layer("rest", 0.001, 0.35)};
  EXPECT_EQ(chosen_from(ranking, 22), Names{"greater"});
}

TEST(FloatNodes, SmallLayersGoFirstIfTogetherTheyDoMoreThanALargeOne) {
  std::vector ranking{layer("large", 0.2, 0.17)};
  ranking[0].elements = 0;
  for (const char* name : {"a", "b", "c"}) ranking.push_back({name, 0.1, 0.05, 0.1});
  for (const char* name : {"d", "e", "f", "g", "h"}) ranking.push_back(layer(name, 0.1, 0.136));
  EXPECT_EQ(chosen_from(ranking, 15), (Names{"a", "b", "c"}));
}

TEST(FloatNodes, LayersOverTheBudgetStayInt8WhileNoneCausesMostOfTheError) {
  const std::vector ranking{layer("small", 0.3, 0.05), layer("a", 0.3, 0.3), layer("b", 0.2, 0.3),
                            layer("c", 0.2, 0.35)};
  EXPECT_EQ(chosen_from(ranking, 15), Names{"small"});
  EXPECT_EQ(chosen_from(ranking, 22), Names{});
}

}  // namespace
}  // namespace octile::testing
