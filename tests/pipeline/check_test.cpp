// Harm that an SQNR of the plain kept-out samples would hide.

#include <algorithm>
#include <iterator>

#include "core/metrics.h"
#include "data/numpy.h"
#include "engine/devices.h"
#include "engine/ort/ort_session.h"
#include "graph/onnx_io.h"
#include "job.h"
#include "quant/statistics/sample_sets.h"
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

TEST_F(QuantizeJob, PredictionsWithOffsetsOfTheirOwnKeepTheirVariation) {
  // The first feature is in other units than the rest, which its grid rounds to zero.
  Tensor weights = random_tensor(DataType::Float32, {6, 16}, 3, -1, 1);
  for (float& weight : weights.values<float>().first(16)) weight /= 2000;
  const auto hidden = b.add("Tanh", {b.add("MatMul", {b.input("x", {-1, 6}), b.constant(weights)})});
  const auto wide = b.add("Tanh", {b.add("MatMul", {hidden, b.random_constant({16, 32}, -0.3F, 0.3F)})});
  const std::vector<float> offsets{47, -122, 5000};
  const auto y =
      b.add("Add", {b.add("MatMul", {wide, b.random_constant({32, 3})}), b.constant(Tensor::from({3}, offsets))});
  const Sampler rows = [](std::uint32_t seed) {
    TensorMap feed = uniform({1, 6})(seed);
    feed["x"].values<float>()[0] *= 2000;
    return feed;
  };
  quantize_model(b.finish({y}), rows, 64);
  EXPECT_TRUE(result.passed) << said();
  std::vector<float> expected;
  std::vector<float> actual;
  for (std::uint32_t seed = 1000; seed < 1020; ++seed) {
    for (const auto& [file, values] : {std::pair{"float.onnx", &expected}, std::pair{"q.onnx", &actual}}) {
      const Tensor row = outputs_of(folder / file, rows(seed)).at(y);
      std::ranges::transform(row.values<float>(), offsets, std::back_inserter(*values), std::minus{});
    }
  }
  EXPECT_GT(sqnr_between(Tensor::from({60}, expected), Tensor::from({60}, actual)), 25);
}

TEST_F(QuantizeJob, AFileThatOnnxRuntimesOwnRewritesSpoilIsSaidToBe) {
  // It takes this for a LayerNormalization, although the quotient is the other way up.
  const auto x = b.add("MatMul", {b.input("x", {1, 8, 2}), b.constant(Tensor::from<float>({2, 2}, {1, -1, 1, -1}))});
  const Attributes last{{"axes", Ints{-1}}};
  const auto centered = b.add("Sub", {x, b.add("ReduceMean", {x}, last)});
  const auto variance = b.add("ReduceMean", {b.add("Pow", {centered, b.scalar(2)})}, last);
  const auto quotient = b.add("Div", {b.add("Sqrt", {b.add("Add", {variance, b.scalar(9)})}), centered});
  const auto y = b.add("Add", {b.add("Mul", {quotient, b.random_constant({2}, 1, 2)}), b.random_constant({2})});
  options.target = "ort";
  quantize_model(b.finish({y}), uniform({1, 8, 2}, 1, 2));
  EXPECT_GT(sqnr(y), 30);
  EXPECT_TRUE(contains(said(), "In ONNX Runtime with its default options")) << said();
  EXPECT_FALSE(result.passed);
}

TEST_F(QuantizeJob, OnnxRuntimeDoesNotRoundTheWeightsOfAFloatLayerBetweenTwoGrids) {
  // One scale for all these weights rounds the small ones to zero. The large ones cancel out.
  const auto twins = b.add("Conv", {b.input("x", {1, 1, 8, 8}), b.constant(Tensor::from<float>({2, 1, 1, 1}, {1, 1}))});
  const auto pooled = b.add("MaxPool", {twins}, {{"kernel_shape", Ints{2, 2}}});
  const auto weights = b.constant(Tensor::from<float>({2, 2, 1, 1}, {1000, 1, -1000, 1}));
  const auto spread = b.add("ConvTranspose", {pooled, weights});
  const auto y = b.add("Add", {b.conv(spread, {2, 2, 1, 1}), pooled});
  options.target = "ort";
  options.overrides = {"*=int8", "op:ConvTranspose=float"};
  quantize_model(b.finish({y}), uniform({1, 1, 8, 8}));
  EXPECT_GT(sqnr(y), 30);
  EXPECT_FALSE(contains(said(), "In ONNX Runtime with its default options")) << said();
}

TEST_F(QuantizeJob, ClearDecisionsThatChangeAreAWarningHoweverGoodTheSqnr) {
  // Clipping the input turns one row in 800, which costs 23 dB.
  const auto weights = b.constant(Tensor::from<float>({2, 2}, {10, 0, 0, 15}));
  const auto y = b.add("Softmax", {b.add("MatMul", {b.input("x", {1, 800, 2}), weights})});
  const Sampler rows = [](std::uint32_t seed) {
    TensorMap feed = uniform({1, 800, 2}, 0.9F, 1)(seed);
    feed["x"].values<float>()[0] = 3;
    return feed;
  };
  quantize_model(b.finish({y}), rows);
  EXPECT_FALSE(contains(said(), "another class")) << said();

  options.overrides = {"op:MatMul=int8", "op:MatMul=range:0:1"};
  run();
  EXPECT_GT(result.outputs.at(0).sqnr_db, 22);
  EXPECT_TRUE(contains(said(), "in 3 of 2400 decisions, and 3 of those had been clear")) << said();
}

TEST_F(QuantizeJob, TheSamplesOfTheCheckSteerNothing) {
  const auto hidden = b.add("Relu", {b.conv(b.input("x", {1, 4, 8, 8}), {8, 4, 3, 3})});
  const Model model = b.finish({b.conv(hidden, {4, 8, 1, 1})});
  quantize_model(model, uniform({1, 4, 8, 8}), 32);
  const std::string before = bytes_of("q.onnx");
  const double sqnr_before = result.outputs.at(0).sqnr_db;

  // Put another sample in the place of one that is checked, until the new one is checked too.
  const auto sets = [&] { return survey_samples(open_dataset(options.data, model.graph.inputs, {}), 1); };
  const std::int64_t position = sets().certifying.at(0);
  for (std::uint32_t seed = 100; seed == 100 || std::ranges::count(sets().certifying, position) == 0; ++seed)
    save_npz(uniform({1, 4, 8, 8}, -1.3F, 1.3F)(seed), folder / "samples" / (std::to_string(1000 + position) + ".npz"));
  run();
  EXPECT_EQ(bytes_of("q.onnx"), before);
  EXPECT_LT(result.outputs.at(0).sqnr_db, sqnr_before - 3);
}

TEST_F(QuantizeJob, AStreamIsCheckedWithTheModelsOwnStates) {
  // The state decays slowly, so it gathers the rounding errors of many steps.
  const auto state = b.input("state", {1, 32});
  const auto drive = b.add("MatMul", {b.input("x", {1, 32}), b.random_constant({32, 32}, -0.05F, 0.05F)});
  std::vector<float> decay(std::size_t{32} * 32);
  for (std::size_t i = 0; i < decay.size(); i += 33) decay[i] = 0.97F;
  const auto next = b.add("Add", {b.add("MatMul", {state, b.constant(Tensor::from({32, 32}, decay))}), drive});
  const Model model = b.finish({next});
  const auto stream_of = [&](const Model& form) {
    const OrtSession session(form, {.threads = 1, .optimize = false});
    std::vector<TensorMap> feeds;
    Tensor carried(DataType::Float32, {1, 32});
    for (std::uint32_t step = 0; step < 200; ++step) {
      (feeds.emplace_back(uniform({1, 32})(step)))["state"] = carried;
      carried = session.run(feeds.back()).at(next);
    }
    return feeds;
  };
  const std::vector<TensorMap> exact = stream_of(model);
  options.overrides = {"*=int8"};
  quantize_model(model, [&](std::uint32_t step) { return exact.at(step % 200); }, 200);
  Similarity streamed;
  for (std::size_t step = 0; const TensorMap& feed : stream_of(load_model(folder / "q.onnx")))
    streamed.add(exact[step++].at("state"), feed.at("state"));
  EXPECT_TRUE(contains(said(), "steps of a stream")) << said();
  EXPECT_GT(sqnr(next, 50), streamed.sqnr_db() + 8) << "one step at a time flatters it";
  EXPECT_NEAR(result.outputs.at(0).sqnr_db, streamed.sqnr_db(), 2);
}

TEST_F(QuantizeJob, TheSummaryGivesTheResultOfEachTaskThatTheOutputsShow) {
  const auto table = b.random_constant({50, 32});
  const auto tokens = b.add("Gather", {table, b.input("ids", {1, 6}, DataType::Int64)});
  const auto hidden = b.add("LayerNormalization",
                            {b.add("MatMul", {tokens, b.random_constant({32, 32})}), b.random_constant({32}, 1, 2)});
  const auto scores = b.add("Softmax", {b.add("MatMul", {hidden, b.random_constant({32, 50})})});
  const Sampler ids = [](std::uint32_t seed) {
    return TensorMap{{"ids", random_tensor(DataType::Int64, {1, 6}, seed, 0, 49)}};
  };
  options.eval_data = options.data;
  quantize_model(b.finish({hidden, scores}), ids);

  Agreement agreement;
  for (std::uint32_t seed = 0; seed < 24; ++seed)
    agreement.add(outputs_of(folder / "float.onnx", ids(seed)).at(scores),
                  outputs_of(folder / "q.onnx", ids(seed)).at(scores));
  ASSERT_EQ(result.tasks.size(), 2);
  EXPECT_EQ(result.tasks[0].kind, "embeddings");
  EXPECT_NEAR(result.tasks[0].agreement, result.outputs.at(0).cosine, 1e-4);
  EXPECT_EQ(result.tasks[1].kind, "tokens");
  EXPECT_EQ(result.tasks[1].count, 24 * 6);
  EXPECT_NEAR(result.tasks[1].agreement, agreement.fraction(), 0.01);
}

TEST_F(QuantizeJob, SureBoxesThatAreLostAreAWarning) {
  const auto x = b.input("x", {1, 20, 4});
  const auto corners =
      b.add("Add", {b.add("Mul", {x, b.scalar(1000)}), b.constant(Tensor::from<float>({4}, {0, 0, 2000, 2000}))});
  const auto scores = b.add("Sigmoid", {b.add("MatMul", {x, b.random_constant({4, 3}, -4, 4)})});
  quantize_model(b.finish({corners, scores}), uniform({1, 20, 4}));
  ASSERT_EQ(result.tasks.size(), 1);
  EXPECT_EQ(result.tasks[0].kind, "boxes");
  EXPECT_FALSE(contains(said(), "loses or adds")) << said();

  options.overrides = {"op:MatMul=int8", "op:MatMul=range:-0.8:0.8"};
  run();
  EXPECT_TRUE(contains(said(), "scores move by") || contains(said(), "loses or adds")) << said();
  EXPECT_GT(result.tasks.at(0).score_drift, 0.025);

  options.overrides = {"op:MatMul=int8", "op:MatMul=range:-0.01:0.01"};
  run();
  EXPECT_TRUE(contains(said(), "loses or adds")) << said();
}

TEST_F(QuantizeJob, AGpuFindsTheSameSensitiveLayerAsTheCpu) {
  // One channel of the sensitive layer's input takes the whole range, and is then all but ignored.
  std::string last = b.input("x", {-1, 8, 8, 8});
  for (int i = 0; i < 4; ++i) last = b.add("Tanh", {b.conv(last, {8, 8, 1, 1})});
  const std::vector<float> gains{1000, 1, 1, 1, 1, 1, 1, 1};
  const auto wide =
      b.add("Abs", {b.add("Conv", {b.add("Sin", {last}), b.constant(uneven_weights({8, 8, 1, 1}, 0, gains))})});
  last = b.add("Conv", {wide, b.constant(uneven_weights({8, 8, 1, 1}, 1, {0.001F, 1, 1, 1, 1, 1, 1, 1}))});
  for (int i = 0; i < 4; ++i) last = b.conv(b.add("Relu", {last}), {8, 8, 1, 1});
  options.target = "openvino";  // It has no smoothing to hide that layer with.
  quantize_model(b.finish({last}), uniform({1, 8, 8, 8}), 64);
  const double on_cpu = sqnr(last);
  ASSERT_FALSE(result.float_layers.empty()) << said();
  const std::vector<FloatLayer> chosen = result.float_layers;

  if (open_backend({})->uses_host_memory()) GTEST_SKIP() << "No GPU can be used";
  options.engine.device = "cuda";
  options.statistics = folder / "gpu.stats";
  run();
  EXPECT_TRUE(std::ranges::equal(result.float_layers, chosen, {}, &FloatLayer::name, &FloatLayer::name)) << said();
  EXPECT_NEAR(sqnr(last), on_cpu, 2);
}

TEST_F(QuantizeJob, ACollapseInOneSampleCostsOnlyTheLayerThatCausesIt) {
  // The last layer's input is a hundred times as large in the one sample whose gain is.
  std::string last = b.input("x", {1, 8, 16, 16});
  for (int i = 0; i < 8; ++i) last = b.add("Sin", {b.conv(last, {8, 8, 1, 1})});
  const Model model = b.finish({b.conv(b.add("Mul", {last, b.input("gain", {1, 1, 1, 1})}), {8, 8, 1, 1})});
  const auto sample = [](std::uint32_t seed, float gain) {
    TensorMap feed = uniform({1, 8, 16, 16})(seed);
    feed["gain"] = Tensor::from<float>({1, 1, 1, 1}, {gain});
    return feed;
  };
  options.effort = Effort::Fast;
  quantize_model(model, [&](std::uint32_t seed) { return sample(seed, 1); }, 64);
  const auto is_judged = [&] {
    return std::ranges::count(survey_samples(open_dataset(options.data, model.graph.inputs, {}), 1).judging, 0) > 0;
  };
  for (std::uint32_t seed = 100; seed == 100 || !is_judged(); ++seed)
    save_npz(sample(seed, 100), folder / "samples/1000.npz");
  run();
  EXPECT_TRUE(result.passed) << said();
  EXPECT_EQ(result.int8_layers, 8) << said();
}

TEST_F(QuantizeJob, LikeInputsShareOneLine) {
  std::vector<std::string> inputs;
  inputs.reserve(60);
  for (int i = 0; i < 60; ++i) inputs.push_back(b.input("past." + std::to_string(i) + ".key", {1, 2}));
  const auto y = b.add("MatMul", {b.add("Concat", inputs, {{"axis", std::int64_t{1}}}), b.random_constant({120, 8})});
  quantize_model(b.finish({y}), [&](std::uint32_t seed) {
    TensorMap feed;
    for (const std::string& input : inputs) feed[input] = uniform({1, 2})(seed * 60 + feed.size()).at("x");
    return feed;
  });
  EXPECT_TRUE(contains(said(), "'past.0.key' (and 59 like it) ranged")) << said();
  EXPECT_LT(result.notes.size(), 5) << said();
}

}  // namespace
}  // namespace octile::testing
