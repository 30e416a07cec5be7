// Models that select, round a size or draw random numbers on the way to their outputs.

#include <algorithm>
#include <cmath>

#include "job.h"
#include "octile/analyze.h"

namespace octile::testing {
namespace {

class SelectingJob : public QuantizeJob {
 protected:
  std::string linear(const std::string& x, std::int64_t inputs, std::int64_t outputs) {
    return b.add("MatMul", {x, b.random_constant({inputs, outputs})});
  }

  /// Rows, and a score for each. So many are close that rounding changes their order in every sample.
  void score_rows() {
    rows = linear(b.input("x", {kRows, 8}), 8, 8);
    scores = b.add("Reshape", {linear(rows, 8, 1), b.integers({kRows})});
  }

  std::string best_rows() {
    score_rows();
    return b.add("Gather", {rows, b.add_with_outputs("TopK", {scores, b.integers({kRows / 2})}, 2)[1]});
  }

  /// The second layer reads small differences between large values, which 8 bits cannot hold.
  std::string fragile(const std::string& x) {
    const auto raised = b.add("Abs", {b.add("Add", {linear(x, 8, 8), b.scalar(5000)})});
    std::vector<float> differences(8 * 4);
    for (int i = 0; i < 4; ++i) {
      differences[2 * i * 4 + i] = 1;
      differences[(2 * i + 1) * 4 + i] = -1;
    }
    return b.add("MatMul", {raised, b.constant(Tensor::from({8, 4}, differences))});
  }

  /// NaN if the check did not compare the tensor.
  [[nodiscard]] double checked(const std::string& tensor) const {
    const auto found = std::ranges::find(result.outputs, tensor, &OutputQuality::name);
    return found == result.outputs.end() ? NAN : found->sqnr_db;
  }

  static constexpr std::int64_t kRows = 200;
  const Sampler samples = uniform({kRows, 8});
  std::string rows;
  std::string scores;
};

TEST_F(SelectingJob, WhatEntersALastSelectionStandsInForTheOutput) {
  const auto y = best_rows();
  quantize_model(b.finish({y}), samples);
  EXPECT_TRUE(std::isnan(checked(y)));
  EXPECT_GT(checked(scores), 30);
  EXPECT_GT(checked(rows), 30);
  EXPECT_TRUE(contains(said(), "cannot be compared value by value")) << said();
}

TEST_F(SelectingJob, LayersAfterASelectionAreCheckedOnTheFloatModelsChoice) {
  const auto y = linear(best_rows(), 8, 4);
  quantize_model(b.finish({y}), samples);
  EXPECT_LT(sqnr(y), 15) << "The order did not change, so this model tests nothing.";
  EXPECT_GT(checked(y), 30);
  EXPECT_GT(checked(scores), 30);
  EXPECT_EQ(result.int8_layers, 3);
  EXPECT_TRUE(result.passed);
  EXPECT_TRUE(contains(said(), "what it does in the float model")) << said();

  const Analysis analysis = analyze(folder / "float.onnx", folder / "q.onnx", {options.data, options.engine});
  ASSERT_EQ(analysis.layers.size(), 3);
  for (const LayerAnalysis& layer : analysis.layers) {
    EXPECT_GT(layer.total_sqnr_db, 30) << layer.name;
    EXPECT_GT(layer.effect.value().output_sqnr_db, 30) << layer.name;
  }
}

TEST_F(SelectingJob, ALayerThatCollapsesAfterASelectionIsFound) {
  const auto y = fragile(best_rows());
  options.effort = Effort::Fast;
  quantize_model(b.finish({y}), samples);
  EXPECT_TRUE(contains(said(), "repaired an output")) << said();
  EXPECT_GT(checked(y), 25);
  EXPECT_EQ(result.int8_layers, 3);

  options.overrides = {"*=int8"};
  run();
  EXPECT_FALSE(result.passed);
}

TEST_F(SelectingJob, ABudgetOnTheSqnrCoversTheLayersAfterASelection) {
  const auto y = linear(best_rows(), 8, 4);
  options.budget = {.max_drop = 30, .metric = "sqnr"};
  quantize_model(b.finish({y}), samples, 48);
  EXPECT_TRUE(result.budget.value().met) << said();
  EXPECT_EQ(result.int8_layers, 3);
  EXPECT_NEAR(result.budget.value().drop, std::min(checked(y), checked(scores)), 1);
}

TEST_F(SelectingJob, SelectedValuesMayFeedALayerOnATargetThatRoundsOutputs) {
  score_rows();
  const auto y = linear(b.add_with_outputs("TopK", {rows, b.integers({4})}, 2)[0], 4, 4);
  options.target = "snpe";
  quantize_model(b.finish({y}), samples);
  EXPECT_GT(checked(y), 30);
  EXPECT_FALSE(contains(said(), "report lacks")) << said();
}

TEST_F(SelectingJob, AMaskIsJudgedByTheValuesThatItWasMadeFrom) {
  score_rows();
  const auto kept = b.add("Compress", {b.input("other", {kRows, 8}), b.add("Greater", {scores, b.scalar(0)})},
                          {{"axis", std::int64_t{0}}});
  const auto y = linear(kept, 8, 4);
  quantize_model(b.finish({y}), [&](std::uint32_t seed) {
    return TensorMap{{"x", samples(seed).at("x")}, {"other", samples(seed + 1000).at("x")}};
  });
  EXPECT_GT(checked(y), 30);
  EXPECT_GT(checked(scores), 30);
  EXPECT_EQ(result.int8_layers, 3);
}

TEST_F(SelectingJob, LayersWhoseSizeDependsOnTheDataRunInInt8) {
  score_rows();
  const auto kept = b.add("Compress", {rows, b.add("Greater", {scores, b.scalar(-100)})}, {{"axis", std::int64_t{0}}});
  quantize_model(b.finish({linear(kept, 8, 27)}), samples);
  EXPECT_DOUBLE_EQ(result.int8_mac_share, 1);
}

TEST_F(SelectingJob, QuantizedLayersThatFallBackCountInTheInt8Share) {
  score_rows();
  const auto stacked = b.add(
      "MatMul", {b.add("Reshape", {rows, b.integers({1, 1, 1, 1, 1, 1, 1, kRows, 8})}), b.random_constant({8, 27})});
  quantize_model(b.finish({stacked, scores}), samples);
  EXPECT_DOUBLE_EQ(result.int8_mac_share, (8 + 1) / (8 + 1 + 27.0));
  EXPECT_TRUE(contains(said(), "leaves 1 quantized layer to ONNX Runtime")) << said();
}

TEST_F(SelectingJob, ARoundedSizeIsASelection) {
  score_rows();
  const auto durations = b.add("Abs", {scores});
  const auto total = b.add("ReduceSum", {b.add("Ceil", {b.add("Mul", {durations, b.scalar(0.5F)})})});
  const auto count = b.add("Cast", {b.add("Div", {total, b.scalar(2)})}, {{"to", std::int64_t{7}}});
  const auto frames = b.add("Tile", {rows, b.integers({4, 1})});
  const auto y = linear(b.add("Slice", {frames, b.add("Neg", {count}), b.integers({4 * kRows})}), 8, 4);
  quantize_model(b.finish({y}), samples);
  EXPECT_LT(sqnr(y), 15) << "No length changed, so this model tests nothing.";
  EXPECT_GT(checked(y), 30);
  EXPECT_EQ(result.int8_layers, 3);
}

TEST_F(SelectingJob, BothModelsGetTheSameRandomNumbers) {
  const auto mean = linear(b.input("x", {kRows, 8}), 8, 8);
  const auto y = linear(b.add("Add", {mean, b.add("RandomNormalLike", {mean})}), 8, 4);
  quantize_model(b.finish({y}), samples);
  EXPECT_GT(checked(y), 30);
  EXPECT_EQ(result.int8_layers, 2);
  EXPECT_TRUE(result.passed);
}

TEST_F(SelectingJob, ADrawnOutputIsJudgedByItsOdds) {
  const auto logits = linear(b.input("x", {kRows, 8}), 8, 8);
  quantize_model(b.finish({b.add("Multinomial", {logits})}, DataType::Int32), samples);
  ASSERT_EQ(result.outputs.size(), 1);
  EXPECT_GT(checked(logits), 30);
}

TEST_F(SelectingJob, ASelectionOnAShapeAloneIsExact) {
  // Older exporters write a range in this way.
  const auto first = linear(b.input("x", {-1, 8}), 8, 8);
  const auto length = b.add("Shape", {first}, {{"end", std::int64_t{1}}});
  const auto ones = b.add("ConstantOfShape", {length}, {{"value", Tensor::from<float>({1}, {1})}});
  const auto range = b.add("Squeeze", {b.add("NonZero", {ones}), b.integers({0})});
  const auto y = b.add("Gather", {first, range});
  quantize_model(b.finish({y}), samples);
  EXPECT_NEAR(checked(y), sqnr(y), 2);
  EXPECT_FALSE(contains(said(), "select")) << said();
}

}  // namespace
}  // namespace octile::testing
