// Low bit widths, GPTQ, pruning, re-estimation and learned rounding, judged in ONNX Runtime on unseen samples.

#include <algorithm>
#include <set>

#include "core/files.h"
#include "core/tensors.h"
#include "engine/session.h"
#include "graph/onnx_io.h"
#include "quant/methods/matrix.h"
#include "quant/model/blocks.h"
#include "quant/model/layers.h"
#include "quant/model/preparation.h"
#include "support.h"
#include "support/reference/reference.h"
#include "train/reconstruction.h"

namespace octile::testing {
namespace {

class Refining : public QuantizeJob {
 protected:
  Refining() {
    options.effort = Effort::Fast;
    options.report = false;
    options.refinement = {.weight_bits = 3, .rounding = Rounding::Nearest, .steps = 60};
  }

  void start(const Model& model, const Sampler& sampler = smooth_image) {
    output_ = model.graph.outputs[0].name;
    quantize_model(model, sampler, 64);
    first_db_ = sqnr(output_, kSamples);
  }

  /// In decibels, over the first run.
  double gain_of(Rounding rounding) {
    options.refinement.rounding = rounding;
    run();
    return sqnr(output_, kSamples) - first_db_;
  }

  void expect_plan_reproduces_model() {
    QuantizeOptions again{
        .engine = options.engine, .plan = folder / "q.plan.json", .fold_batch_norm = options.fold_batch_norm};
    again.report = false;
    quantize(folder / "float.onnx", folder / "again.onnx", again);
    EXPECT_TRUE(bytes_of("again.onnx") == bytes_of("q.onnx"));
  }

 private:
  /// Another processor learns other roundings, and on a few samples that alone moves the result by decibels.
  static constexpr std::uint32_t kSamples = 200;

  std::string output_;
  double first_db_ = 0;
};

/// Attention and a feed-forward part, each with a residual and a normalization in front, between two more layers.
Model transformer(std::int64_t length) {
  ModelBuilder b;
  const auto linear = [&](const std::string& x) {
    return b.add(
        "Add", {b.add("MatMul", {x, b.random_constant({16, 16}, -0.4F, 0.4F)}), b.random_constant({16}, -0.1F, 0.1F)});
  };
  const auto norm = [&](const std::string& x) {
    return b.add("LayerNormalization", {x, b.random_constant({16}, 0.5F, 1.5F)});
  };
  std::string x = linear(b.input("x", {-1, length, 16}));
  const std::string n = norm(x);
  const std::string scores = b.add("MatMul", {linear(n), b.add("Transpose", {linear(n)}, {{"perm", Ints{0, 2, 1}}})});
  const std::string weights = b.add("Softmax", {b.add("Mul", {scores, b.scalar(0.1F)})});
  x = b.add("Add", {x, linear(b.add("MatMul", {weights, linear(n)}))});
  x = b.add("Add", {x, linear(b.add("Relu", {linear(norm(x))}))});
  return b.finish({linear(x)});
}

/// Sequences of 3 to 6 positions whose features are three values repeated.
TensorMap sequence(std::uint32_t number) {
  const std::int64_t length = 3 + number % 4;
  const Tensor causes = random_tensor(DataType::Float32, {length, 3}, number);
  Tensor x = random_tensor(DataType::Float32, {1, length, 16}, number + 1000, -0.05F, 0.05F);
  for (std::size_t i = 0; float& value : x.values<float>()) {
    value += causes.values<float>()[i / 16 * 3 + i % 16 % 3];
    ++i;
  }
  return {{"x", x}};
}

std::vector<int> layer_positions(const Graph& graph) {
  std::vector<int> layers;
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    if (weight_layout(graph, graph.nodes[position])) layers.push_back(position);
  }
  return layers;
}

/// The number of layers and the last operator of each block.
std::string blocks_text(const Graph& graph, int most_layers) {
  const std::vector<int> layers = layer_positions(graph);
  std::string text;
  for (const Block& block : find_blocks(graph, layers, most_layers)) {
    text += std::to_string(
        std::ranges::count_if(layers, [&](int layer) { return layer >= block.first && layer < block.end; }));
    text += graph.nodes[block.end - 1].op + " ";
  }
  return text;
}

TEST(Blocks, FollowResidualsAndStopBeforeAverages) {
  EXPECT_EQ(blocks_text(residual_network().graph, 6), "1Relu 2Relu 3Relu 1Gemm ");
  EXPECT_EQ(blocks_text(residual_network().graph, 1), "1Relu 1Relu 1Relu 1Relu 1Conv 1Relu 1Gemm ");
  EXPECT_EQ(blocks_text(transformer(4).graph, 6), "1Add 4Add 2Add 1Add ");
  EXPECT_EQ(inner_layers(residual_network().graph).size(), 5);
}

TEST(Algebra, FactorsAMatrixWiderThanABandAndSolvesTheRowsBelowIt) {
  constexpr std::int64_t kSide = 150;
  const Algebra algebra(1);
  const Matrix x(random_tensor(DataType::Float32, {400, kSide}, 1));
  const Matrix panel(kSide + 2, kSide);
  algebra.add_gram(panel, x);
  panel.add(kSide, 0, x.block(0, 0, 2, kSide));
  const Matrix given(panel.tensor().clone());
  algebra.factor(panel, 1e-6F);
  for (std::int64_t i = 0; i < panel.rows(); i += i < kSide - 7 ? 7 : 1) {
    for (std::int64_t j = 0; j <= std::min(i, kSide - 1); ++j) {
      double product = 0;
      for (std::int64_t k = 0; k <= j; ++k) product += panel[i][k] * panel[j][k];
      ASSERT_NEAR(product, given[i][j], 1e-3) << i << " " << j;
    }
  }
}

TEST_F(Refining, InnerLayersHaveSoManyLevelsAndTheEngineAgreesWithOnnxRuntime) {
  options.refinement.activation_bits = 4;
  start(residual_network());
  Model model = load_model(folder / "q.onnx");
  const std::vector<Tensor> weights = stored_weights(model);
  for (const Tensor& integers : weights) {
    const auto [low, high] = std::ranges::minmax(to_integers(integers));
    EXPECT_EQ(low >= -4 && high <= 3, &integers != &weights.front() && &integers != &weights.back());
  }
  const TensorMap feed{{"x", random_tensor(DataType::Float32, {1, 3, 8, 8}, 1, -9, 9)}};  // Far beyond every range.
  const std::string& output = model.graph.outputs[0].name;
  EXPECT_GT(sqnr_between(outputs_of(folder / "q.onnx", feed).at(output), Session(model, kOneCore).run(feed).at(output)),
            35);
  EXPECT_GT(result.int8_mac_share, 0.99);

  std::vector<std::string> inputs;
  for (const Node& node : model.graph.nodes) {
    if (node.is("Conv")) inputs.push_back(node.inputs[0]);
  }
  infer_shapes(model);
  const TensorMap values =
      OrtSession(with_outputs(model, {inputs[0], inputs[1], inputs[2], inputs[3]}), {.optimize = false}).run(feed);
  for (const auto& [name, value] : values) {
    const std::set<float> levels(value.values<float>().begin(), value.values<float>().end());
    EXPECT_EQ(levels.size() <= 16, name != inputs[0]) << name;
  }
  expect_plan_reproduces_model();
}

TEST_F(Refining, GptqBeatsNearestWhetherActivationsAreInMemoryOrOnDisk) {
  start(residual_network());
  EXPECT_GT(gain_of(Rounding::Gptq), 4);
  expect_plan_reproduces_model();
  const std::string in_memory = bytes_of("q.onnx");
  options.refinement.cache_mb = 0;
  options.engine.threads = 2;
  run();
  EXPECT_TRUE(bytes_of("q.onnx") == in_memory);
}

TEST_F(Refining, GptqTakesGroupsDilationUnevenPaddingAndAsymmetricWeights) {
  std::string x = b.conv(b.input("x", {1, 3, 8, 8}), {8, 3, 1, 1});
  x = b.conv(x, {8, 4, 3, 2}, {{"group", std::int64_t{2}}, {"dilations", Ints{1, 2}}, {"pads", Ints{0, 1, 2, 0}}});
  x = b.conv(x, {8, 1, 3, 3},
             {{"group", std::int64_t{8}}, {"strides", Ints{2, 1}}, {"auto_pad", std::string("SAME_LOWER")}});
  const Model model = b.finish({b.conv(x, {4, 8, 1, 1})});
  start(model);
  EXPECT_GT(gain_of(Rounding::Gptq), 3);
  options.target = "snpe";
  options.refinement = {.rounding = Rounding::Nearest};
  start(model);
  EXPECT_GT(gain_of(Rounding::Gptq), 0);
}

TEST_F(Refining, TheDefaultEffortSparesAGoodModelGptqButNotLowBitsAndTheHighestTriesItAlways) {
  options.effort = Effort::Default;
  options.refinement = {};
  // On smooth images and without a mean over the pixels, rounding has much to gain.
  const std::string hidden = b.add("Relu", {b.conv(b.input("x", {1, 3, 8, 8}), {16, 3, 3, 3})});
  const std::string inner = b.add("Relu", {b.conv(hidden, {16, 16, 3, 3})});
  start(b.finish({b.conv(inner, {8, 16, 3, 3})}));
  EXPECT_TRUE(plan().learned.empty());
  options.effort = Effort::Max;
  run();
  EXPECT_FALSE(plan().learned.empty());
  EXPECT_TRUE(contains(said(), "GPTQ cut the error"));
  options.effort = Effort::Default;
  options.refinement.weight_bits = 4;
  run();
  EXPECT_TRUE(contains(said(), "GPTQ cut the error"));
  EXPECT_TRUE(result.float_layers.empty());
}

TEST_F(Refining, PruningLeavesItsPatternAndMakesUpForPartOfTheLoss) {
  options.refinement = {.two_of_four = true};
  const Model model = residual_network();
  start(model);
  const Tensor pruned = stored_weights(load_model(folder / "q.onnx"))[1];
  const std::vector<std::int64_t> levels = to_integers(transposed(pruned, {0, 2, 3, 1}));
  for (auto four = levels.begin(); four != levels.end(); four += 4) ASSERT_GE(std::count(four, four + 4, 0), 2);

  Model zeroed = model;
  const std::vector<Tensor> weights = stored_weights(load_model(folder / "q.onnx"));
  for (std::size_t layer = 0; const int position : layer_positions(model.graph)) {
    Tensor& values = zeroed.graph.constants.at(model.graph.nodes[position].inputs[1]);
    values = values.clone();
    for (std::size_t i = 0; const std::int64_t level : to_integers(weights[layer++]))
      values.values<float>()[i++] *= level == 0 ? 0 : 1;
  }
  const std::string& output = model.graph.outputs[0].name;
  const double made_up = sqnr(output);
  save_model(zeroed, folder / "q.onnx");
  EXPECT_GT(made_up, sqnr(output) + 1.5);

  options.refinement = {.sparsity = 0.75};
  run();
  EXPECT_NEAR(
      static_cast<double>(std::ranges::count(to_integers(stored_weights(load_model(folder / "q.onnx"))[2]), 0)) /
          (8 * 8 * 9),
      0.75, 0.02);
}

TEST_F(Refining, ReestimatingBatchNormUndoesTheShiftThatRoundingCauses) {
  options.fold_batch_norm = false;
  start(residual_network(-1, true));
  options.refinement.reestimate_batch_norm = true;
  EXPECT_GT(gain_of(Rounding::Nearest), 2);
  expect_plan_reproduces_model();
}

TEST_F(Refining, APlanIsRefusedWithoutItsOwnLearnedValues) {
  options.refinement.rounding = Rounding::Gptq;
  start(residual_network());
  std::filesystem::rename(folder / "q.plan.json", folder / "old.plan.json");
  EXPECT_TRUE(contains(error_of([&] { load_plan(folder / "old.plan.json"); }), "old.plan.npz"));
  options.refinement.weight_bits = 5;
  run();
  std::filesystem::copy_file(folder / "q.plan.npz", folder / "old.plan.npz");
  EXPECT_TRUE(contains(error_of([&] { load_plan(folder / "old.plan.json"); }), "another Plan's"));
}

TEST_F(Refining, OptionsThatContradictEachOtherAreRefused) {
  options.refinement = {.weight_bits = 1};
  EXPECT_TRUE(contains(error(), "2 to 8"));
  options.refinement = {.rounding = Rounding::Brecq, .sparsity = 0.5};
  EXPECT_TRUE(contains(error(), "Cannot combine pruning"));
  options.refinement = {.weight_bits = 4};
  options.from_cache = folder / "cache";
  EXPECT_TRUE(contains(error(), "--from-cache"));
}

TEST_F(Refining, EachWayOfLearningBeatsNearestOnAModelOfFixedBatch) {
  SKIP_WITHOUT_TRAINER();
  options.refinement.activation_bits = 5;
  start(residual_network(1));
  options.refinement.steps = 200;  // With fewer, chance decides how far the activations' scales have settled.
  const std::vector<Tensor> nearest = stored_weights(load_model(folder / "q.onnx"));
  const Plan calibrated = plan();
  for (const Rounding method : {Rounding::AdaRound, Rounding::Brecq, Rounding::QDrop}) {
    EXPECT_GT(gain_of(method), 4) << static_cast<int>(method);
    EXPECT_EQ(plan().tensors[2].grid == calibrated.tensors[2].grid, method == Rounding::AdaRound);
    const std::vector<std::int64_t> before = to_integers(nearest[1]);
    for (std::size_t i = 0; const std::int64_t level : to_integers(stored_weights(load_model(folder / "q.onnx"))[1]))
      ASSERT_LE(std::abs(level - before[i++]), 1);
  }
  expect_plan_reproduces_model();
  EXPECT_FALSE(std::filesystem::exists(folder / "q.rounding-checkpoint.npz"));
}

TEST_F(Refining, ATransformerIsRefinedOnSequencesOfDifferentLengths) {
  start(transformer(-1), sequence);
  EXPECT_GT(gain_of(Rounding::Gptq), 3);
  SKIP_WITHOUT_TRAINER();
  options.refinement.steps = 30;
  EXPECT_GT(gain_of(Rounding::Brecq), 2);
  EXPECT_TRUE(contains(said(), "each of 4 blocks")) << said();
}

TEST_F(Refining, ABlockThatCannotBeDifferentiatedKeepsItsRoundingAndIsNamed) {
  SKIP_WITHOUT_TRAINER();
  const std::string x = b.conv(b.input("x", {1, 3, 8, 8}), {4, 3, 1, 1});
  const std::string inner = b.conv(b.add("LRN", {b.conv(x, {4, 4, 1, 1})}, {{"size", std::int64_t{3}}}), {4, 4, 1, 1});
  options.refinement.rounding = Rounding::Brecq;
  start(b.finish({b.conv(b.add("Add", {inner, x}), {4, 4, 1, 1})}));
  EXPECT_TRUE(contains(said(), "keeps its rounding. Cannot compute gradients")) << said();
  EXPECT_TRUE(contains(said(), "each of 2 blocks"));
}

TEST_F(Refining, LearningGoesOnFromACheckpointToTheSameResult) {
  SKIP_WITHOUT_TRAINER();
  Model model = residual_network();
  start(model);
  infer_shapes(model);
  const Dataset samples{"images", 16, [](std::int64_t number) { return Sample{"image", smooth_image(number)}; }};
  const Testbed testbed;
  train::Trainer trainer(kOneCore);
  std::int64_t resumed = 0;
  const auto learn = [&](train::Checkpoint& checkpoint) {
    Plan learned = plan();
    resumed = train::reconstruct(trainer, {model, samples, testbed, 1 << 20}, {.method = Rounding::QDrop, .steps = 20},
                                 checkpoint, learned)
                  .resumed_blocks;
    save_plan(learned, folder / "learned.json");
    return bytes_of("learned.json");
  };
  train::Checkpoint first(folder / "c.npz", 1, 0);
  const std::string whole = learn(first);

  train::Checkpoint second(folder / "c.npz", 1);
  second.sections.erase("block" + std::to_string(model.graph.nodes.size() - 1));
  EXPECT_EQ(learn(second), whole);
  EXPECT_EQ(resumed, 3);
  EXPECT_TRUE(train::Checkpoint(folder / "c.npz", 2).sections.empty());
  write_file(folder / "c.npz", "PK");
  EXPECT_TRUE(train::Checkpoint(folder / "c.npz", 1).sections.empty());
}

}  // namespace
}  // namespace octile::testing
