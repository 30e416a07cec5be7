// Learning that starts from a Plan which this job did not find: that of a checkpoint, or one that the user gives.

#include "core/error.h"
#include "core/files.h"
#include "data/numpy.h"
#include "octile/train.h"
#include "quant/statistics/statistics.h"
#include "support.h"

namespace octile::testing {
namespace {

class Resuming : public QuantizeJob {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_TRAINER();
    const auto wide =
        b.add("Conv", {b.input("x", {1, 8, 8, 8}), b.constant(uneven_weights({8, 8, 1, 1}, 0, {100, 1, 1, 1}))});
    const auto narrow = b.constant(uneven_weights({8, 8, 1, 1}, 1, {0.01F, 1, 1, 1}));
    output = b.add("Conv", {b.add("Relu", {wide}), narrow});
    options.overrides = {"*=int8"};
    options.calibrator = "minmax";
    options.report = false;
    quantize_model(b.finish({output}), uniform({1, 8, 8, 8}));
    ASSERT_FALSE(plan().equalizations.empty());
  }

  TrainResult train() {
    return train_model(folder / "float.onnx", folder / "q.onnx",
                       {.data = options.data,
                        .engine = kOneCore,
                        .recipe = {.epochs = 2, .batch = 8},
                        .qat = options,
                        .checkpoint_seconds = 0});
  }

  /// The job fails once after it has learned. Its second attempt calibrates otherwise, as a later release might.
  void expect_same_model_after_failure(const std::function<void()>& job) {
    bool fails = false;
    options.budget = Budget{.max_drop = 1, .score = [&](const std::filesystem::path&, BudgetPhase) {
                              if (fails) fail_input("Stopped.");
                              return 1.0;
                            }};
    job();
    const std::string whole = bytes_of("q.onnx");
    fails = true;
    EXPECT_TRUE(contains(error_of(job), "Stopped."));
    fails = false;

    Statistics statistics = load_statistics(folder / "q.stats");
    for (auto& [tensor, histogram] : statistics.tensors) {
      add_to_histogram(histogram, Tensor::from<float>({1}, {2 * histogram.max}), -1);
      histogram.channel_min = histogram.channel_max = {};
    }
    save_statistics(statistics, folder / "q.stats");
    std::filesystem::remove(folder / "q.onnx");  // A result that failed its check would leave it there.
    job();
    EXPECT_TRUE(bytes_of("q.onnx") == whole);
    std::filesystem::remove(folder / "q.onnx");
    job();
    EXPECT_FALSE(bytes_of("q.onnx") == whole) << "the checkpoint is gone, so the new statistics count";
  }

  std::string output;
};

TEST_F(Resuming, LearnedRoundingKeepsTheGridsThatItBeganWith) {
  options.refinement = {.rounding = Rounding::Brecq, .steps = 20};
  expect_same_model_after_failure([&] { run(); });
}

TEST_F(Resuming, QatKeepsTheGridsThatItBeganWith) {
  expect_same_model_after_failure([&] { train(); });
}

TEST_F(Resuming, OneOtherSampleAmongManyStartsAfreshAndKeepsTheCheckpoint) {
  Tensor samples = random_tensor(DataType::Float32, {2000, 8, 8, 8}, 1);
  Tensor validation = random_tensor(DataType::Float32, {200, 8, 8, 8}, 2);
  bool fails = true;
  options.budget = Budget{.max_drop = 1, .score = [&](const std::filesystem::path&, BudgetPhase) {
                            if (fails) fail_input("Stopped.");
                            return 1.0;
                          }};
  const auto train_on_them = [&] {
    save_npz({{"x", samples}}, folder / "many.npz");
    save_npz({{"x", validation}}, folder / "validation.npz");
    TrainOptions training{.data = {folder / "many.npz"}, .engine = kOneCore, .recipe = {.epochs = 1, .batch = 500}};
    training.validation_data.path = folder / "validation.npz";
    training.qat = options;
    training.checkpoint_seconds = 0;
    return train_model(folder / "float.onnx", folder / "q.onnx", training);
  };
  write_file(folder / "q.checkpoint.npz", "not a checkpoint");
  EXPECT_TRUE(contains(error_of(train_on_them), "Stopped."));
  EXPECT_EQ(bytes_of("q.checkpoint.kept-1.npz"), "not a checkpoint");
  const std::string checkpoint = bytes_of("q.checkpoint.npz");
  fails = false;
  validation.values<float>()[512] += 1;
  EXPECT_EQ(train_on_them().resumed_steps, 0);
  EXPECT_TRUE(bytes_of("q.checkpoint.kept-2.npz") == checkpoint);

  validation = random_tensor(DataType::Float32, {200, 8, 8, 8}, 2);
  write_file(folder / "q.checkpoint.npz", checkpoint);
  EXPECT_GT(train_on_them().resumed_steps, 0);
}

TEST_F(Resuming, QatTrainsTheModelAsAGivenPlanEqualizesIt) {
  const double before = sqnr(output);
  std::filesystem::rename(folder / "q.plan.json", options.plan = folder / "given.json");
  options.overrides.clear();
  options.calibrator = "auto";
  const TrainResult trained = train();
  EXPECT_GT(trained.quantized->outputs.at(0).sqnr_db, 40) << "against the model as it was trained";
  EXPECT_GT(sqnr(output), before - 1);
}

}  // namespace
}  // namespace octile::testing
