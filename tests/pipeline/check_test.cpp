// Harm that an SQNR of the plain kept-out samples would hide.

#include "job.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

/// Lines of unequal length, whose values lie far from zero.
TensorMap bright_line(std::uint32_t seed) { return uniform({1, 4, 8 + seed % 5 * 8}, 1, 2)(seed); }

TEST_F(QuantizeJob, SamplesOfUnequalSizeAreAlsoMeasuredPadded) {
  // The second layer's input is under 1 in every sample, and 4 where the first one reads zeros.
  const auto mean = b.constant(Tensor::from({4, 4, 1}, std::vector(16, -0.6F)));
  const auto shift = b.constant(Tensor::from({4}, std::vector(4, 4.0F)));
  const auto first = b.add("Conv", {b.input("x", {-1, 4, -1}), mean, shift});
  const auto y = b.conv(b.add("Abs", {first}), {8, 4, 1});
  quantize_model(b.finish({y}), bright_line, 40);
  EXPECT_TRUE(contains(said(), "also measured padded")) << said();
  const TensorMap padding = uniform({1, 4, 8}, 0, 0)(0);
  EXPECT_GT(
      sqnr_between(outputs_of(folder / "float.onnx", padding).at(y), outputs_of(folder / "q.onnx", padding).at(y)), 30);

  options.overrides = {"*=int8"};
  run();
  EXPECT_GT(sqnr(y), 30);
  EXPECT_TRUE(contains(said(), "warning: The output '" + y)) << said();
}

TEST_F(QuantizeJob, ClearDecisionsThatChangeAreAWarningHoweverGoodTheSqnr) {
  // Clipping the input turns one row in 400, which costs 23 dB.
  const auto weights = b.constant(Tensor::from<float>({2, 2}, {10, 0, 0, 15}));
  const auto y = b.add("Softmax", {b.add("MatMul", {b.input("x", {1, 400, 2}), weights})});
  const Sampler rows = [](std::uint32_t seed) {
    TensorMap feed = uniform({1, 400, 2}, 0.9F, 1)(seed);
    feed["x"].values<float>()[0] = 3;
    return feed;
  };
  quantize_model(b.finish({y}), rows);
  EXPECT_FALSE(contains(said(), "another class")) << said();

  options.overrides = {"op:MatMul=int8", "op:MatMul=range:0:1"};
  run();
  EXPECT_GT(result.outputs.at(0).sqnr_db, 22);
  EXPECT_TRUE(contains(said(), "in 3 of 1200 decisions, and 3 of those had been clear")) << said();
}

}  // namespace
}  // namespace octile::testing
