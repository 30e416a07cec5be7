// The files of version1/ are never written again. The engine file's test is in tests/engine/session.

#include <numeric>

#include "../data/helpers.h"
#include "core/log.h"
#include "engine/ort/ort_session.h"
#include "graph/onnx_io.h"
#include "graph/recurrent.h"
#include "octile/train.h"
#include "quant/plan.h"
#include "quant/statistics/statistics.h"
#include "targets/calibration_cache.h"
#include "train/checkpoint.h"
#include "train/trainer.h"

namespace octile::testing {
namespace {

class Version1 : public ::testing::Test {
 protected:
  Version1() {
    std::filesystem::copy(source_folder() / "tests/formats/version1", folder.path());
    options.data = {.path = folder / "samples.npz", .preprocess = "unit mean=0.5 std=0.25"};
    options.engine = {.device = "cpu", .threads = 1};
    options.effort = Effort::Fast;
    options.report = false;
  }

  QuantizeResult run(const std::string& model = "model.onnx") {
    return quantize(folder / model, folder / "new.onnx", options);
  }

  TrainResult train(const std::string& output, std::optional<QuantizeOptions> qat = {}) {
    return train_model(folder / "model.onnx", folder / output,
                       {.data = options.data,
                        .engine = options.engine,
                        .recipe = {.epochs = 4, .batch = 4, .rate = 0.01},
                        .qat = std::move(qat),
                        .checkpoint_seconds = 0});
  }

  [[nodiscard]] Tensor output_of(const std::string& model) const {
    return OrtSession(load_model(folder / model), {.threads = 1, .optimize = false})
        .run({{"x", random_tensor(DataType::Float32, {16, 3, 2, 2}, 1, -2, 2)}})
        .at("y");
  }

  void replace_in(const std::string& file, const std::string& from, const std::string& to) const {
    std::string content = content_of(folder / file);
    put(folder / file, content.replace(content.find(from), from.size(), to));
  }

  static void expect_later(const std::string& message, const std::string& file) {
    EXPECT_TRUE(contains(message, file) && contains(message, "version is 2 and this release reads 1. Upgrade"))
        << message;
  }

  ScratchFolder folder;
  QuantizeOptions options;
};

TEST_F(Version1, ThePlanGivesTheModelThatItGaveThen) {
  const Plan plan = load_plan(options.plan = folder / "q.plan.json");
  EXPECT_EQ(plan.model_hash, 0xbdef51211893b401);
  EXPECT_EQ(plan.tensors.at(1).grid, (QuantGrid{{DataType::UInt8}, 0.015351407F}));
  EXPECT_EQ(
      plan.layers.at(0).weights,
      (WeightPlan{.axis = 0, .balanced = true, .scales = {0.003198803F, 0.00182692F, 0.0062636784F, 0.0022145559F}}));
  EXPECT_EQ(to_integers(plan.learned.at("Conv_0").at(1)),
            (Numbers{59, 127, 49, -127, 85, 42, -127, 127, 85, 71, 0, 127}));
  EXPECT_EQ(to_floats(plan.learned.at("Gemm_4").at(2)), (Floats{-0.8343163F, 0.117582954F, 0.62708235F}));
  run();
  EXPECT_EQ(to_floats(output_of("new.onnx")), to_floats(output_of("q.onnx")));

  replace_in("q.plan.json", R"("version": 1)", R"("version": 2)");
  expect_later(error_of([&] { run(); }), "q.plan.json");
}

TEST_F(Version1, EveryOtherKeyOfAPlanIsRead) {
  const Plan plan = load_plan(folder / "other_keys.plan.json");
  EXPECT_EQ(plan.target, "ort:vnni");
  const TensorPlan& tensor = plan.tensors.at(0);
  EXPECT_EQ(tensor.grid, (QuantGrid{{DataType::UInt8, 4}, 0.5F, 3}));
  EXPECT_TRUE(tensor.name == "a" && tensor.for_all_readers && tensor.clipped_share == 0.25 && tensor.reason == "why");
  EXPECT_EQ(plan.layers.at(0).weights, (WeightPlan{1, 1, {DataType::UInt8, 6}, 64, false, {0.25F, 2}, {5, 9}}));
  EXPECT_EQ(plan.layers.at(0).bias_correction, (Floats{-0.5F, 0.125F}));
  EXPECT_EQ(plan.layers.at(1).quantized_inputs, std::vector{0});
  EXPECT_EQ(plan.layers.at(1).recurrence.value().weights, (WeightPlan{.input = 2, .scales = {4}}));
  EXPECT_EQ(plan.layers.at(1).recurrence.value().hidden_scale, 0.0078125F);
  EXPECT_TRUE(!plan.layers.at(2).int8 && plan.layers.at(2).name == "head" && plan.layers.at(2).op == "Gemm");
  EXPECT_EQ(plan.equalizations.at(0).tensor, "a");
  EXPECT_EQ(plan.equalizations.at(0).factors, (Floats{1, 8}));
}

TEST_F(Version1, TheStatisticsAreReused) {
  const Statistics statistics = load_statistics(options.statistics = folder / "q.stats");
  const Histogram& input = statistics.tensors.at("x");
  EXPECT_EQ(input.min, -2);
  EXPECT_NEAR(input.max, (254.0 / 255 - 0.5) / 0.25, 1e-6);
  EXPECT_EQ(input.channel_max.size(), 3);
  EXPECT_GT(input.pages.at(0xC0000000U >> 23U)[0], 0) << "the bin of -2";
  std::uint64_t values = input.zeros;
  for (const auto& [key, page] : input.pages) values = std::reduce(page.begin(), page.end(), values);
  EXPECT_EQ(values, 18 * 12) << "two of the samples were kept out";
  const std::vector<std::string> notes = run().notes;
  EXPECT_TRUE(contains(notes.at(0), "were reused")) << notes.at(0);

  replace_in("q.stats", "statistics\n\1", "statistics\n\2");
  expect_later(error_of([&] { run(); }), "q.stats");
}

TEST_F(Version1, TheOriginOfACacheTellsItsModelFromAnother) {
  const CacheOrigin origin = load_origin(options.from_cache = folder / "trt.calibration.cache").value();
  EXPECT_EQ(origin.text, 0x7d001731ef3d808e);
  EXPECT_EQ(origin.models, (std::vector<std::uint64_t>{0x481ad023bb9a00f8, 0xbdef51211893b401}));
  run();
  EXPECT_FLOAT_EQ(load_plan(folder / "new.plan.json").tensors.at(0).grid.scale, 2.0F / 127);
  Model retrained = load_model(folder / "model.onnx");
  retrained.graph.constants["bias"] = counting({3});
  save_model(retrained, folder / "retrained.onnx");
  EXPECT_TRUE(contains(error_of([&] { run("retrained.onnx"); }), "is stale"));

  replace_in("trt.calibration.cache.origin", "origin 1", "origin 2");
  expect_later(error_of([&] { run(); }), "trt.calibration.cache.origin");
}

TEST_F(Version1, AModelRemembersItsPreprocessing) {
  const auto first_sample = [&] {
    const Model model = load_model(folder / "q.onnx");
    return to_floats(
        open_dataset({.path = folder / "samples.npz"}, model.graph.inputs, model.metadata).read(0).feed.at("x"));
  };
  const Floats pixels = to_floats(load_npz(folder / "samples.npz").at("x"));
  for (std::size_t i = 0; const float value : first_sample())
    EXPECT_NEAR(value, (pixels.at(i++) / 255 - 0.5) / 0.25, 1e-6);

  replace_in("q.onnx", "v1 color", "v2 color");
  EXPECT_TRUE(contains(error_of(first_sample), "'v2 color=rgb"));
}

TEST_F(Version1, AModelRemembersTheGridOfItsHiddenState) {
  EXPECT_EQ(find_hidden_scale(load_model(folder / "lstm.onnx"), "cell"), 0.0033597911F);
  const auto run_lstm = [&] { Engine(folder / "lstm.onnx", options.engine).run({{"x", counting({5, 1, 4})}}); };
  EXPECT_EQ(error_of(run_lstm), "(no error)");

  replace_in("lstm.onnx", "hidden_scale.v1", "hidden_scale.v2");
  EXPECT_TRUE(contains(error_of(run_lstm), "'octile.hidden_scale.v2:cell' is from a later release"));
}

TEST_F(Version1, TrainingResumesFromTheCheckpoint) {
  if (train::find_trainer().empty()) GTEST_SKIP() << "This build has no trainer.";
  const TrainResult resumed = train("trained.onnx");
  const TrainResult whole = train("whole.onnx");
  EXPECT_EQ(resumed.resumed_steps, 5);
  EXPECT_NEAR(resumed.epochs.back().validation_loss, whole.epochs.back().validation_loss, 1e-4);
  EXPECT_GT(sqnr_between(output_of("whole.onnx"), output_of("trained.onnx")), 60);
  EXPECT_LT(sqnr_between(output_of("model.onnx"), output_of("trained.onnx")), 40) << "training moved it";
}

TEST_F(Version1, QatResumesFromTheCheckpoint) {
  if (train::find_trainer().empty()) GTEST_SKIP() << "This build has no trainer.";
  options.overrides = {"*=int8"};
  const TrainResult resumed = train("qat.onnx", options);
  EXPECT_EQ(resumed.resumed_steps, 5);
  EXPECT_NEAR(resumed.epochs.at(0).validation_loss, 3.7768145, 1e-6) << "as stored";
  EXPECT_NEAR(resumed.epochs.back().validation_loss, 3.0514, 0.02) << "as when it was not killed";
}

TEST_F(Version1, LearnedRoundingResumesFromTheCheckpoint) {
  if (train::find_trainer().empty()) GTEST_SKIP() << "This build has no trainer.";
  options.overrides = {"*=int8"};
  options.refinement = {.rounding = Rounding::AdaRound, .steps = 20};
  set_verbosity(Verbosity::Notes);
  ::testing::internal::CaptureStderr();
  const std::string error = error_of([&] { quantize(folder / "model.onnx", folder / "rounded.onnx", options); });
  const std::string notes = ::testing::internal::GetCapturedStderr();
  set_verbosity(Verbosity::Silent);
  ASSERT_EQ(error, "(no error)");
  EXPECT_TRUE(contains(notes, "Resuming from")) << notes;

  const Plan plan = load_plan(folder / "rounded.plan.json");
  EXPECT_EQ(to_integers(plan.learned.at("Conv_0").at(1)),
            (Numbers{59, 127, 49, -127, 85, 42, -127, 127, 85, 71, 0, 127}));
  EXPECT_EQ(plan.tensors.at(1).grid.scale, 0.0153514072F);
  EXPECT_GT(sqnr_between(output_of("model.onnx"), output_of("rounded.onnx")), 25);
}

TEST_F(Version1, ALaterCheckpointIsNotStartedOver) {
  TensorMap arrays = load_npz(folder / "trained.checkpoint.npz");
  auto mark = arrays.extract(arrays.lower_bound("octile-checkpoint-1-"));
  mark.key().replace(0, mark.key().rfind('-'), "octile-checkpoint-2");
  arrays.insert(std::move(mark));
  save_npz(arrays, folder / "later.npz");
  expect_later(error_of([&] { train::Checkpoint(folder / "later.npz", 1); }), "later.npz");
}

}  // namespace
}  // namespace octile::testing
