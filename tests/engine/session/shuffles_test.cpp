// Reshapes and Transposes in turn, as models use them to regroup pixels.

#include <algorithm>
#include <numeric>
#include <random>

#include "engine/session/suite.h"

namespace octile::testing {
namespace {

TEST_P(OnDevice, RunsRandomShuffles) {
  std::mt19937 random(1);
  for (int draw = 0; draw < 40; ++draw) {
    Net net(Quantization::None);
    std::string x = net.add("Abs", {net.input("x", {2, 12, 6})});
    for (int turn = 0; turn < 2 + draw % 2; ++turn) {
      Ints shape(2 + random() % 4, 1);
      for (const int factor : {2, 2, 2, 2, 3, 3}) shape[random() % shape.size()] *= factor;
      Ints order(shape.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::shuffle(order, random);
      x = net.transpose(net.reshape(x, shape), order);
    }
    check(net.finish({net.reshape(x, {8, 18})}));
  }
}

TEST(Compiler, CopiesOnceToTurnAnImageIntoPatches) {
  Net net(Quantization::WeightedOnly);
  std::string x = net.layer(net.input("x", {2, 16, 8, 8}), 16, 32, 1);
  x = net.reshape(net.transpose(net.reshape(x, {256, 2, 4, 2}), {0, 2, 1, 3}), {2, 32, 16, 4});
  x = net.reshape(net.transpose(x, {0, 3, 2, 1}), {8, 16, 32});
  Mocked mocked(net.finish({net.add("MatMul", {net.feed(x), net.weights({32, 32}, 1)})}));
  const std::vector<LayerReport> layers = mocked.layers();
  EXPECT_EQ(count_copies(layers), 2) << listing(layers);  // The other rounds the input.
}

TEST_P(OnDevice, FusesAnActivationThatComesAfterAShuffle) {
  Net net(Quantization::None);
  const std::string x = net.reshape(net.layer(net.input("x", {2, 16, 4, 6}), 16, 32, 3), {2, 32, 24});
  const Model model = net.finish({net.add("Sigmoid", {net.transpose(x, {0, 2, 1})})});
  check(model);
  const std::vector<LayerReport> layers = Mocked(model).layers();
  EXPECT_EQ(std::ssize(layers) - count_copies(layers), 1) << listing(layers);
}

}  // namespace
}  // namespace octile::testing
