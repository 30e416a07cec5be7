// How the job treats samples, saved statistics, Plans and rules.

#include <algorithm>
#include <array>
#include <cmath>

#include "core/files.h"
#include "graph/onnx_io.h"
#include "job.h"
#include "octile/evaluate.h"
#include "quant/statistics/statistics.h"

namespace octile::testing {
namespace {

/// Conv, BatchNorm, Relu, Conv, Softmax, with nodes named after what they are.
class SmallJob : public QuantizeJob {
 protected:
  Model model(std::int64_t batch = -1) {
    const auto first = b.conv(b.input("x", {batch, 4, -1}), {8, 4, 3});
    const auto statistic = [&] { return b.random_constant({8}, 0.5F, 1.5F); };
    hidden = b.add("Relu", {b.add("BatchNormalization", {first, statistic(), statistic(), statistic(), statistic()})});
    y = b.add("Softmax", {b.conv(hidden, {8, 8, 3})});
    Model made = b.finish({y});
    for (std::size_t i = 0; const char* name : {"first", "norm", "relu", "second", "softmax"})
      made.graph.nodes[i++].name = name;
    return made;
  }

  [[nodiscard]] Histogram seen(const std::string& tensor) const {
    return load_statistics(folder / "q.stats").tensors.at(tensor);
  }

  void edit_plan(const std::string& from, const std::string& to) {
    std::string text = bytes_of("q.plan.json");
    text.replace(text.find(from), from.size(), to);
    options.plan = folder / "edited.json";
    write_file(options.plan, text);
  }

  Sampler samples = uniform({1, 4, 20});
  std::string hidden;
  std::string y;
};

TEST_F(SmallJob, FilesDependOnlyOnTheSetOfSamples) {
  const Sampler with_outlier = [&](std::uint32_t seed) {
    return seed == 0 ? uniform({1, 4, 20}, -9, 9)(0) : samples(seed);
  };
  quantize_model(model(), with_outlier, 40);
  const std::vector<std::string> before{bytes_of("q.onnx"), bytes_of("q.plan.json"), bytes_of("q.stats")};
  write_samples("samples", [&](std::uint32_t seed) { return with_outlier((seed + 1) * 7 % 40); }, 40);
  std::filesystem::remove(folder / "q.stats");
  options.engine.threads = 3;
  options.batch = 8;
  run();
  EXPECT_TRUE(before == (std::vector{bytes_of("q.onnx"), bytes_of("q.plan.json"), bytes_of("q.stats")}));
}

TEST_F(SmallJob, SamplesOfAnyLengthRunAndDimensionsStayDynamic) {
  quantize_model(model(), [](std::uint32_t seed) { return uniform({1, 4, Ints{17, 64, 300}[seed % 3]})(seed); });
  EXPECT_GT(sqnr(y), 30);
  EXPECT_EQ(load_model(folder / "q.onnx").graph.inputs.at(0).shape, (Shape{-1, 4, -1}));
  EXPECT_EQ(outputs_of(folder / "q.onnx", uniform({3, 4, 9})(0)).at(y).shape(), (Shape{3, 8, 5}));
}

TEST_F(SmallJob, AFixedBatchCountsEachSampleOnceAndItsFillingNever) {
  quantize_model(model(8), samples, 19);
  EXPECT_EQ(result.samples, 19);
  EXPECT_EQ(result.check_samples, 2);
  EXPECT_EQ(count_of(seen("x")), 15 * 4 * 20);
  EXPECT_EQ(count_of(seen(hidden)), 15 * 8 * 18);
}

TEST_F(QuantizeJob, ABatchThatAReshapeFixesIsUsed) {
  const auto y =
      b.add("MatMul", {b.add("Reshape", {b.input("x", {-1, 4, 4}), b.integers({1, 16})}), b.random_constant({16, 8})});
  options.batch = 8;
  quantize_model(b.finish({y}), uniform({1, 4, 4}));
  EXPECT_GT(sqnr(y), 30);
}

TEST_F(SmallJob, WithFewSamplesAllCalibrateAndTheCheckSaysSo) {
  options.calibrator = "minmax";
  options.overrides = {"*=int8"};
  quantize_model(model(), [](std::uint32_t seed) { return uniform({1, 4, 20}, -1, seed == 0 ? 50 : 1)(seed); }, 3);
  EXPECT_EQ(result.checked_on, "calibration samples");
  EXPECT_GT(seen("x").max, 45);
  EXPECT_FLOAT_EQ(grid_of("x").scale, (seen("x").max - seen("x").min) / 255);
}

TEST_F(SmallJob, StatisticsAreReusedUntilTheModelOrTheSamplesChange) {
  Model changing = model();
  quantize_model(changing, samples);
  options.calibrator = "entropy";
  options.target = "ort";
  options.keep_float = {"first"};
  run();
  EXPECT_TRUE(contains(said(), "were reused")) << said();
  write_samples("samples", samples, 25);
  run();
  EXPECT_TRUE(contains(said(), "the samples have changed")) << said();
  changing.graph.constants.at(changing.graph.nodes[0].inputs[1]).values<float>()[0] += 1;
  quantize_model(changing, samples, 25);
  EXPECT_TRUE(contains(said(), "the model has changed")) << said();
  options.data.preprocess = "divide=2";
  run();
  EXPECT_TRUE(contains(said(), "were reused")) << "it does not apply to these arrays: " << said();
}

TEST_F(SmallJob, BadInputIsNamedAndLeavesEarlierFilesAlone) {
  quantize_model(model(), samples);
  const std::string before = bytes_of("q.onnx");
  write_file(folder / "q.stats", bytes_of("q.stats").substr(0, 100));
  EXPECT_TRUE(contains(error(), "q.stats"));
  write_samples(
      "samples",
      [&](std::uint32_t seed) {
        TensorMap feed = samples(seed);
        if (seed == 7) feed["x"].values<float>()[3] = std::nanf("");
        return feed;
      },
      20);
  EXPECT_TRUE(contains(error(), "1007.npz"));
  write_samples("samples", samples, 0);
  EXPECT_TRUE(contains(error(), "samples'"));
  options.data.path.clear();
  options.refinement.rounding = Rounding::Gptq;
  EXPECT_TRUE(contains(error(), "--data"));
  options.refinement.rounding = Rounding::Auto;
  options.pad_mask = "mask";
  EXPECT_TRUE(contains(error(), "no such input"));
  options.calibrator = "best";
  EXPECT_TRUE(contains(error(), "no calibrator 'best'"));
  EXPECT_TRUE(bytes_of("q.onnx") == before);
}

TEST_F(SmallJob, WarnsIfEvaluationSamplesWerePreprocessedOtherwise) {
  options.eval_data.path = folder / "evaluation";
  write_samples("evaluation", uniform({1, 4, 20}, 0, 255), 4);
  quantize_model(model(), samples);
  EXPECT_EQ(result.checked_on, "evaluation samples");
  EXPECT_TRUE(contains(said(), "The input 'x' ranged from") && contains(said(), "values are clipped")) << said();
  EXPECT_FALSE(result.passed);
  write_samples("evaluation", uniform({1, 4, 20}, 0, 0.01F), 4);
  run();
  EXPECT_TRUE(contains(said(), "% of the range")) << said();
}

TEST_F(SmallJob, RulesReachFoldedNodesAndTellTheirEffect) {
  options.keep_float = {"norm", "op:Softmax"};
  options.config = folder / "rules";
  write_file(options.config, "sec*=per-tensor\nsecond=range:0:51\n");
  quantize_model(model(), samples);
  EXPECT_EQ(result.int8_layers, 1);
  EXPECT_TRUE(contains(said(), "first: the rule 'norm' keeps it in float")) << said();
  EXPECT_TRUE(contains(said(), "'norm=float' matches 1 node, of which 1 would be INT8 without it and 0 with it"));
  EXPECT_EQ(plan().layers.at(1).weights.value().scales.size(), 1);
  EXPECT_FLOAT_EQ(grid_of(hidden).scale, 0.2F);
  options.keep_float = {"third"};
  EXPECT_TRUE(contains(error(), "'third' matches no node"));
  options.keep_float = {"*"};
  run();
  EXPECT_FALSE(result.passed);
}

TEST_F(SmallJob, AnUnfoldedBatchNormGetsNoGridOfItsOwn) {
  options.fold_batch_norm = false;
  quantize_model(model(), samples);
  EXPECT_EQ(std::ranges::count(load_model(folder / "q.onnx").graph.nodes, "BatchNormalization", &Node::op), 1);
  EXPECT_EQ(plan().tensors.size(), 2);
  EXPECT_GT(sqnr(y), 30);
}

TEST_F(SmallJob, AnEditedPlanIsAppliedAndChecked) {
  quantize_model(model(), samples);
  edit_plan(R"("precision":"int8")", R"("precision":"float")");
  run();
  EXPECT_EQ(result.int8_layers, 1);
  EXPECT_EQ(std::ranges::count(load_model(folder / "q.onnx").graph.nodes, "QuantizeLinear", &Node::op), 1);
  EXPECT_GT(result.outputs.at(0).sqnr_db, 30);
  options.data.path.clear();
  run();
  EXPECT_TRUE(contains(said(), "was not checked")) << said();
}

TEST_F(SmallJob, ABadPlanIsRefusedWithItsFault) {
  quantize_model(model(), samples);
  const std::vector<std::array<std::string, 3>> edits{
      {R"("version": 1)", R"("version": 2)", "version is 2"},
      {R"("model_hash": ")", R"("model_hash": "0", "was": ")", "another model"},
      {R"("scale":)", R"("scale":-)", "entry 'x', a scale is not positive"},
      {R"("zero_point":0)", R"("zero_point":200)", "from -128 to 127"},
      {R"("name":"x")", R"("name":"z")", "no such tensor"},
      {R"("name":"first")", R"("name":"last")", "no such node"},
      {R"("scales":[)", R"("scales":[1,)", "need 8 scales"},
      {R"("quantized_inputs":[0])", R"("quantized_inputs":[7])", "input 7"},
      {R"("layers")", "", "edited.json"},
  };
  for (const auto& [from, to, fault] : edits) {
    edit_plan(from, to);
    EXPECT_TRUE(contains(error(), fault)) << error();
  }
}

TEST_F(QuantizeJob, PaddingAndTheNanInItCountInNoRange) {
  // Padded positions hold 1000 in one branch and NaN in the other.
  const auto x = b.input("x", {1, 12, 8});
  const auto mask =
      b.add("Unsqueeze",
            {b.add("Cast", {b.input("mask", {1, 12}, DataType::Int64)}, {{"to", std::int64_t{1}}}), b.integers({2})});
  const auto invalid = b.add("Div", {b.add("Mul", {x, mask}), mask});
  const auto project = [&](const std::string& input) { return b.add("MatMul", {input, b.random_constant({8, 8})}); };
  const Sampler padded = [](std::uint32_t seed) {
    TensorMap feed = uniform({1, 12, 8})(seed);
    std::vector<std::int64_t> valid(12, 1);
    std::fill(valid.begin() + 6 + seed % 5, valid.end(), 0);
    std::ranges::fill(feed["x"].values<float>().subspan((6 + seed % 5) * 8), 1000);
    feed["mask"] = Tensor::from({1, 12}, valid);
    return feed;
  };
  const auto y = project(x);
  quantize_model(b.finish({y, project(invalid)}), padded);
  EXPECT_TRUE(contains(said(), "NaN or infinity, first seen at the node 'Div")) << said();
  EXPECT_LT(grid_of(invalid).scale, 0.01F);

  options.pad_mask = "mask";
  run();
  EXPECT_FALSE(contains(said(), "NaN"));
  EXPECT_LT(grid_of("x").scale, 0.01F);
  EXPECT_GT(result.outputs.at(0).sqnr_db, 35);

  write_samples("evaluation", padded, 8);
  options.eval_data.path = folder / "evaluation";
  run();
  EXPECT_FALSE(contains(said(), "clipped")) << said();
  EXPECT_GT(result.evaluation.value().outputs.at(0).sqnr_db, 35);
  EvaluateOptions evaluation{{options.eval_data, options.engine}, folder / "float.onnx"};
  EXPECT_GT(evaluate(folder / "q.onnx", evaluation).outputs.at(0).sqnr_db, 35) << "the model remembers its mask";
  evaluation.pad_mask = "mask";
  EXPECT_GT(evaluate(folder / "q.onnx", evaluation).outputs.at(0).sqnr_db, 35);
  evaluation.pad_mask = "absent";
  EXPECT_THROW(evaluate(folder / "q.onnx", evaluation), Error);
}

TEST_F(QuantizeJob, AStreamingModelTakesIdsAndRecordedStatesAndReportsItsRecurrentLayer) {
  const auto embedded = b.add("Gather", {b.random_constant({10, 8}), b.input("ids", {1, 1}, DataType::Int64)});
  const auto step = b.add("MatMul", {b.add("Add", {b.input("x", {1, 1, 8}), embedded}), b.random_constant({8, 8})});
  const auto state = b.add_with_outputs(
      "GRU", {step, b.random_constant({1, 12, 8}), b.random_constant({1, 12, 4}), "", "", b.input("h", {1, 1, 4})}, 2,
      {{"hidden_size", std::int64_t{4}}})[1];
  const Sampler stream = [](std::uint32_t seed) {
    TensorMap feed = uniform({1, 1, 8})(seed);
    feed["ids"] = random_tensor(DataType::Int64, {1, 1}, seed, 0, 9);
    feed["h"] = Tensor(DataType::Float32, {1, 1, 4});
    return feed;
  };
  quantize_model(b.finish({state}), stream);
  EXPECT_TRUE(contains(said(), "warning: The input 'h' is the same in every sample")) << said();
  EXPECT_TRUE(contains(said(), "linear_before_reset"));
  options.data.states = {state + ":h"};
  run();
  EXPECT_TRUE(result.warnings.empty()) << said();
  EXPECT_GT(sqnr(state), 25);
}

}  // namespace
}  // namespace octile::testing
