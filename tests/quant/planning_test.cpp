// Placement, shared grids, rules, weights and equalization: all that needs no samples.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "core/files.h"
#include "core/tensors.h"
#include "engine/ort/ort_session.h"
#include "graph/onnx_io.h"
#include "quant/measuring/staged_model.h"
#include "quant/methods/equalization.h"
#include "quant/model/preparation.h"
#include "quant/plan/weights.h"
#include "quant/planner/rules.h"
#include "support/fixtures.h"
#include "support/model_builder.h"
#include "targets/targets.h"

namespace octile::testing {
namespace {

using Names = std::vector<std::string>;

class Planning : public ::testing::Test {
 protected:
  std::string conv(const std::string& input, std::int64_t channels = 8) { return b.conv(input, {8, channels, 1, 1}); }
  std::string relu(const std::string& input) { return b.add("Relu", {input}); }

  const Graph& finish(const Names& outputs) {
    model = b.finish(outputs);
    infer_shapes(model);
    return model.graph;
  }

  Names quantized(const Names& outputs) { return quantized_tensors(model.graph, place(finish(outputs), target)); }

  [[nodiscard]] std::string maker_of(const std::string& tensor) const {
    return model.graph.nodes[GraphIndex(model.graph).producer(tensor)].name;
  }

  void observe(const std::string& tensor, float low, float high) {
    add_to_histogram(statistics.tensors[tensor], Tensor::from<float>({2}, {low, high}), -1);
  }

  [[nodiscard]] TensorMap run(const Model& which) const {
    return OrtSession(which, {.threads = 1, .optimize = false}).run(feed);
  }

  ModelBuilder b;
  std::string x = b.input("x", {1, 8, 4, 4});
  TensorMap feed{{"x", random_tensor(DataType::Float32, {1, 8, 4, 4}, 1)}};
  Target target = find_target("octile");
  Model model;
  Statistics statistics;
};

TEST_F(Planning, AResidualBlockHasGridsOnItsSkipAndPoolingButNotInsideItsKernels) {
  const auto stem = relu(conv(x));
  const auto inner = relu(conv(stem));
  const auto block = relu(b.add("Add", {conv(inner), stem}));
  const auto pooled = b.add("GlobalAveragePool", {block});
  const auto flat = b.add("Flatten", {pooled});
  EXPECT_EQ(quantized({b.add("Gemm", {flat, b.random_constant({8, 3})})}),
            (Names{x, stem, inner, block, pooled, flat}));
}

TEST_F(Planning, OfTwoConvolutionsTheShorterPathIsTheSkip) {
  const auto skip = conv(x);
  const auto inner = relu(conv(x));
  const auto sum = b.add("Add", {skip, conv(inner)});
  EXPECT_EQ(quantized({conv(sum)}), (Names{x, skip, inner, sum}));
}

TEST_F(Planning, DecomposedActivationsStayWholeAndSqueezeExciteReads8Bits) {
  const auto first = conv(x);
  const auto silu = b.add("Mul", {first, b.add("Sigmoid", {first})});
  const auto second = conv(silu);
  const auto ramp = b.add("Clip", {b.add("Add", {second, b.scalar(3)}), b.scalar(0), b.scalar(6)});
  const auto swish = b.add("Div", {b.add("Mul", {second, ramp}), b.scalar(6)});
  const auto pooled = b.add("GlobalAveragePool", {swish});
  const auto gate = b.add("HardSigmoid", {conv(pooled)});
  const auto excited = b.add("Mul", {swish, gate});
  EXPECT_EQ(quantized({conv(excited)}), (Names{x, silu, swish, pooled, gate, excited}));
}

TEST_F(Planning, ATransformersResidualStreamStaysFloat) {
  const auto project = [&](const std::string& input) { return b.add("MatMul", {input, b.random_constant({4, 4})}); };
  const auto normalize = [&](const std::string& input) {
    return b.add("LayerNormalization", {input, b.random_constant({4})});
  };
  const auto stream = project(x);
  const auto first = normalize(stream);
  const auto second = normalize(b.add("Add", {project(first), stream}));
  const auto third = normalize(b.add("Add", {project(second), second}));
  EXPECT_EQ(quantized({project(third)}), (Names{x, first, second, third}));
}

TEST_F(Planning, AMaskGetsNoGridEvenIfTheTargetHasAnIntegerSoftmax) {
  target.operators["Softmax"] = {OperatorRule::Role::Arithmetic};
  const auto mask = b.constant(Tensor::from<float>({4}, {0, 0, 0, -10000}));
  const auto masked = b.add("Softmax", {b.add("Add", {conv(x), mask})});
  const auto scores = conv(masked);
  const auto plain = b.add("Softmax", {scores});
  EXPECT_EQ(quantized({conv(plain)}), (Names{x, masked, scores, plain}));
}

TEST_F(Planning, DataMovementSharesAGridUnlessThatRuinsAnotherReader) {
  const auto small = relu(conv(x));
  const auto private_small = relu(conv(x));
  const auto large = relu(conv(x));
  const auto pooled = b.add("MaxPool", {large}, {{"kernel_shape", Ints{2, 2}}, {"strides", Ints{2, 2}}});
  const auto resized = b.add("Resize", {pooled, "", b.constant(Tensor::from<float>({4}, {1, 1, 2, 2}))});
  const auto joined = b.add("Concat", {small, private_small, resized}, {{"axis", std::int64_t{1}}});
  const Graph& graph = finish({conv(joined, 24), conv(small)});
  observe(x, -1, 1);
  observe(joined, 0, 100);
  const auto shared_with_concat = [&] {
    return share_grids(graph, place(graph, target), statistics, {}).back().members;
  };
  observe(small, 0, 1);
  EXPECT_EQ(shared_with_concat(), (Names{private_small, large, pooled, resized, joined}));
  observe(small, 0, 70);
  EXPECT_EQ(shared_with_concat(), (Names{small, private_small, large, pooled, resized, joined}));
}

TEST_F(Planning, ALayerThatDecodesACoordinateStaysFloat) {
  const Graph& graph = finish({b.conv(b.add("Softmax", {conv(x)}, {{"axis", std::int64_t{1}}}), {1, 8, 1, 1})});
  EXPECT_EQ(quantized_tensors(graph, place_chosen(graph, target, {})), Names{x});
}

TEST_F(Planning, RulesSelectByNamePatternTypeAndRegionAndTheLastWins) {
  const auto first = conv(x);
  const auto second = conv(relu(first));
  const auto aside = conv(first);
  const auto third = conv(second);
  const Graph& graph = finish({third, aside});
  const auto float_layers = [&](const std::vector<Rule>& rules) {
    Choices choices;
    apply_rules(rules, graph, graph, target, choices);
    Names layers{first, second, aside, third};
    std::erase_if(layers, [&](const std::string& layer) { return !choices.float_nodes.contains(maker_of(layer)); });
    return layers;
  };
  EXPECT_EQ(float_layers({{maker_of(second), "float"}}), Names{second});
  EXPECT_EQ(float_layers({{"C?nv*", "float"}, {maker_of(first), "int8"}}), (Names{second, aside, third}));
  EXPECT_EQ(float_layers({{"op:Relu", "float"}}), Names{});
  EXPECT_EQ(float_layers({{maker_of(first) + ".." + maker_of(third), "float"}}), (Names{first, second, third}));
  EXPECT_EQ(float_layers({{maker_of(second) + "..", "float"}}), (Names{second, third}));
  EXPECT_TRUE(contains(error_of([&] { float_layers({{"op:Gemm", "float"}}); }), "'op:Gemm' matches no node"));
}

TEST_F(Planning, AConfigurationFileNamesItsBadLine) {
  const ScratchFolder folder;
  write_file(folder / "rules", "# Comment\r\n\r\n/a=b/Conv = percentile:99\r\n");
  EXPECT_EQ(read_rules(folder / "rules").at(0).selector, "/a=b/Conv");
  write_file(folder / "rules", "a=float\nb=half\n");
  EXPECT_TRUE(contains(error_of([&] { read_rules(folder / "rules"); }), "Line 2"));
}

class Equalizing : public Planning {
 protected:
  /// Equalizes as if the channels of these tensors were far apart, checks the function, and returns those that changed.
  Names equalized_among(const Names& tensors, const std::string& y) {
    finish({y});
    for (const std::string& tensor : tensors) {
      const Shape& shape = model.graph.spec(tensor)->shape;
      add_to_histogram(statistics.tensors[tensor], random_tensor(DataType::Float32, {1, shape[1]}, 5, 0, 50), 1);
    }
    Model equalized = model;
    const auto changed = equalize(equalized, plan_equalizations(model, statistics, true));
    EXPECT_GT(sqnr_between(run(model).at(y), run(equalized).at(y)), 100);
    Names names = tensors;
    std::erase_if(names, [&](const std::string& tensor) { return !changed.contains(tensor); });
    return names;
  }
};

TEST_F(Equalizing, KeepsTheFunctionAndStopsAtClip) {
  const auto first = relu(conv(x));
  const auto depthwise = relu(b.conv(first, {8, 1, 3, 3}, {{"group", std::int64_t{8}}}));
  const auto clipped =
      b.add("Clip", {b.conv(depthwise, {8, 4, 1, 1}, {{"group", std::int64_t{2}}}), b.scalar(0), b.scalar(0.5F)});
  const auto rows = b.add("Reshape", {conv(clipped), b.integers({4, 8})});
  const auto normal = b.add("LayerNormalization", {rows, b.random_constant({8}), b.random_constant({8})});
  const auto weights = b.random_constant({8, 8});
  const auto hidden = relu(b.add("Add", {b.add("MatMul", {normal, weights}), b.random_constant({8})}));
  const auto y = b.add("Gemm", {hidden, weights}, {{"transB", std::int64_t{1}}});
  EXPECT_EQ(equalized_among({x, first, depthwise, clipped, normal, hidden}, y),
            (Names{first, depthwise, normal, hidden}));
}

TEST_F(Equalizing, FollowsChannelsThroughResidualsConcatsAndShuffles) {
  const Attributes channels{{"axis", std::int64_t{1}}};
  const auto stream = relu(conv(x));
  const auto sum = b.add("Add", {conv(stream), stream});
  const auto pairs = b.add("Reshape", {b.add("Concat", {sum, x}, channels), b.integers({1, 2, 8, 4, 4})});
  const auto shuffled =
      b.add("Reshape", {b.add("Transpose", {pairs}, {{"perm", Ints{0, 2, 1, 3, 4}}}), b.integers({1, 16, 4, 4})});
  const Names halves = b.add_with_outputs("Split", {shuffled}, 2, channels);
  const auto mixed = b.add("Concat", {halves[0], relu(conv(halves[1]))}, channels);
  const auto flat = b.add("Flatten", {b.add("GlobalAveragePool", {mixed})});
  const Names tensors{stream, halves[1], flat};
  EXPECT_EQ(equalized_among(tensors, b.add("Gemm", {flat, b.random_constant({16, 3})})), tensors);
}

TEST_F(Planning, AStagedModelGivesWhatTheWholeWouldAfterAnyEdit) {
  // Each tensor that is edited is a layer's result plus an input of zeros, through which the whole model gets the edit.
  std::vector<std::string> sums;
  std::string last = x;
  const auto aside = conv(x);
  for (int i = 0; i < 9; ++i) {
    sums.push_back(b.add("Add", {conv(last), b.input("edit" + std::to_string(i), {-1, -1, -1, -1})}));
    last = b.add("Tanh", {i % 4 == 3 ? b.add("Add", {sums.back(), aside}) : sums.back()});
  }
  finish({last});
  const auto feed_with_edits = [&](const Shape& of) {
    TensorMap all = feed;
    for (int i = 0; i < 9; ++i) all["edit" + std::to_string(i)] = Tensor(DataType::Float32, of);
    return all;
  };
  const Shape shape = OrtSession(with_outputs(model, {aside})).run(feed_with_edits({1, 1, 1, 1})).at(aside).shape();
  const TensorMap plain = feed_with_edits(shape);
  const StagedModel staged(model, {sums.begin(), sums.end()}, {}, true);
  const TensorMap values = staged.run(plain);
  for (const std::vector<int>& places : std::vector<std::vector<int>>{{0}, {2}, {4}, {8}, {1, 2}, {0, 7}}) {
    TensorMap edits;
    TensorMap edited = plain;
    for (const int place : places) {
      const Tensor& change = edited["edit" + std::to_string(place)] = random_tensor(DataType::Float32, shape, place);
      Tensor& sum = edits[sums[place]] = values.at(sums[place]).clone();
      std::ranges::transform(sum.values<float>(), change.values<float>(), sum.values<float>().begin(), std::plus{});
    }
    EXPECT_GT(sqnr_between(OrtSession(model).run(edited).at(last), staged.rerun(values, edits).at(last)), 80);
  }
}

TEST(Weights, RoundToWithinHalfAStepInEveryFormat) {
  const Tensor weights = random_tensor(DataType::Float32, {4, 6, 3}, 1, -0.2F, 1);
  for (const WeightFormat& format : {WeightFormat{}, {.symmetric = false}, {.power_of_two = true}, {.limit = 64}}) {
    const WeightPlan plan = plan_weights(weights, 1, format, 0);
    const Tensor integers = quantize_weights(weights, plan);
    const std::vector<float> restored = to_floats(dequantize_weights(integers, plan));
    for (std::size_t i = 0; i < restored.size(); ++i) {
      const float scale = plan.scales[i / 3 % 6];
      const float weight = weights.values<float>()[i];
      // A power of two may end 1% short of the largest weight, to spare doubling the step.
      const bool is_clipped = format.power_of_two && weight > 127 * scale;
      ASSERT_NEAR(restored[i], weight, is_clipped ? 0.0101F * weight : 0.501F * scale);
    }
    EXPECT_LE(std::ranges::max(to_integers(integers)), format.symmetric ? format.limit : 255);
  }
}

TEST(Weights, BalancedRoundingCancelsTheErrorsOfEachKernel) {
  const Tensor weights = random_tensor(DataType::Float32, {4, 20, 3, 3}, 1);
  WeightPlan plan = plan_weights(weights, 0, {}, 0);
  plan.balanced = true;
  const std::vector<float> levels = to_floats(quantize_weights(weights, plan));
  for (std::size_t kernel = 0; kernel < 80; ++kernel) {
    float sum = 0;
    for (std::size_t i = kernel * 9; i < kernel * 9 + 9; ++i) {
      const float error = levels[i] - weights.values<float>()[i] / plan.scales[kernel / 20];
      ASSERT_LT(std::abs(error), 1);
      sum += error;
    }
    ASSERT_LE(std::abs(sum), 0.501F);
  }
}

}  // namespace
}  // namespace octile::testing
