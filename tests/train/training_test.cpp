// The train and compare jobs, judged by the engine on unseen samples.

#include <algorithm>
#include <atomic>
#include <set>

#include "core/error.h"
#include "core/files.h"
#include "core/tensors.h"
#include "data/numpy.h"
#include "engine/ort/ort_session.h"
#include "graph/onnx_io.h"
#include "octile/evaluate.h"
#include "pipeline/commands/compare.h"
#include "quant/plan/qdq_writer.h"
#include "support.h"
#include "support/reference/reference.h"
#include "train/augmentation.h"
#include "train/epochs.h"
#include "train/recipe.h"

namespace octile::testing {
namespace {

class Training : public ::testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_TRAINER();
    options = {.data = write_samples("train.npz", 0, 256), .engine = kOneCore, .recipe = {.epochs = 4, .batch = 16}};
    unseen = write_samples("test.npz", 1000, 100);
  }

  DataOptions write_samples(const std::string& name, std::uint32_t first, std::int64_t count,
                            std::int64_t classes = kClasses) {
    std::vector<float> images;
    std::vector<std::int64_t> labels;
    for (std::uint32_t number = first; number < first + count; ++number) {
      std::ranges::copy(to_floats(smooth_image(number).at("x")), std::back_inserter(images));
      labels.push_back(number % kClasses % classes);
    }
    save_npz(TensorMap{{"x", Tensor::from({count, 3, 8, 8}, images)}, {"y", Tensor::from({count}, labels)}},
             folder / name);
    return {.path = folder / name, .labels = "y"};
  }

  TrainResult run(const std::string& from, const std::string& to) {
    TrainResult result = train_model(folder / from, folder / to, options);
    EXPECT_EQ(checker_complaint(folder / to), "");
    return result;
  }

  /// Writes "trained.onnx".
  TrainResult train_afresh(std::int64_t batch = -1) {
    save_model(residual_network(batch), folder / "random.onnx");
    options.fresh = true;
    TrainResult result = run("random.onnx", "trained.onnx");
    options.fresh = false;
    return result;
  }

  double top1(const std::string& model) { return evaluate(folder / model, {{unseen, kOneCore}}).accuracy->top1; }

  ScratchFolder folder;
  TrainOptions options;
  DataOptions unseen;
};

TEST_F(Training, QatRefusesARoundedSizeBeforeALayer) {
  const std::string text = R"((float[N,3,8,8] x, float[4,3,1,1] w, float[4,4,1,1] wk) => (float[N,4,?,8] y)
      <int64[1] zero = {0}, int64[1] two = {2}> {
      a = Conv(x, w)  peak = ReduceMax<keepdims = 0>(a)  size = Abs(peak)  whole = Ceil(size)
      count = Cast<to = 7>(whole)  end = Unsqueeze(count, zero)  part = Slice(a, zero, end, two)  y = Conv(part, wk) })";
  save_model(model_from_text(text), folder / "sized.onnx");
  options.qat = QuantizeOptions();
  options.recipe.distill = true;
  EXPECT_TRUE(contains(error_of([&] { run("sized.onnx", "q.onnx"); }), "cannot go through 'whole'"));
}

TEST_F(Training, FreshWeightsLearnTheLabelsEvenIfTheModelFixesItsBatch) {
  options.recipe.shift = 1;
  options.recipe.flip = true;
  options.validation_data = unseen;
  const TrainResult result = train_afresh(1);
  EXPECT_LT(top1("random.onnx"), 0.6);
  EXPECT_GT(top1("trained.onnx"), 0.95);
  EXPECT_EQ(top1("trained.onnx"), result.epochs.at(result.best_epoch).validation_top1);
  EXPECT_EQ(result.epochs.size(), 5);
  const Model trained = load_model(folder / "trained.onnx");
  EXPECT_EQ(std::ranges::count(trained.graph.nodes, "BatchNormalization", &Node::op), 6);
  EXPECT_EQ(trained.graph.inputs[0].shape[0], 1);
}

TEST_F(Training, ANewClassifierTakesOtherClasses) {
  train_afresh();
  options.data = write_samples("train.npz", 0, 256, 2);
  unseen = write_samples("test.npz", 1000, 100, 2);
  options.classes = 2;
  options.recipe.rate = 0.01;
  run("trained.onnx", "two.onnx");
  EXPECT_GT(top1("two.onnx"), 0.95);
  EXPECT_EQ(
      run_in_stock_runtime(serialize_model(load_model(folder / "two.onnx")), smooth_image(0)).begin()->second.shape(),
      (Shape{1, 2}));
}

TEST_F(Training, QatRecoversWhatTwoBitsLoseAndExportsWhatWasTrained) {
  train_afresh();
  options.recipe.rate = 0.003;
  options.validation_data = unseen;
  for (const bool folds : {true, false}) {
    options.qat = QuantizeOptions{
        .effort = Effort::Fast, .refinement = {.weight_bits = 2, .activation_bits = 2}, .fold_batch_norm = folds};
    options.recipe.distill = options.recipe.fixed_scales = !folds;
    const TrainResult result = run("trained.onnx", "qat.onnx");
    const EpochResult& best = result.epochs.at(result.best_epoch);
    EXPECT_LT(best.validation_loss, result.epochs[0].validation_loss / 2) << folds;
    EXPECT_NEAR(top1("qat.onnx"), *best.validation_top1, 0.011);
    EXPECT_GT(result.quantized->outputs.at(0).sqnr_db, 30);
    EXPECT_EQ(contains(operators_of(load_model(folder / "qat.onnx")), "BatchNormalization"), !folds);
    EXPECT_EQ(contains(std::string(map_file(folder / "qat.plan.json", "Plan").text()), "then learned"), folds);

    quantize(folder / "trained.onnx", folder / "again.onnx",
             {.data = options.data, .engine = kOneCore, .plan = folder / "qat.plan.json", .fold_batch_norm = folds});
    EXPECT_TRUE(map_file(folder / "again.onnx", "model").text() == map_file(folder / "qat.onnx", "model").text());
  }
}

TEST_F(Training, QatStartsFromTheVeryWeightsOfThePlan) {
  Model model = residual_network();
  save_model(model, folder / "float.onnx");
  quantize(folder / "float.onnx", folder / "ptq.onnx",
           {.data = options.data, .engine = kOneCore, .effort = Effort::Fast});
  Plan plan = load_plan(folder / "ptq.plan.json");
  for (LayerPlan& layer : plan.layers) {
    if (layer.op != "Conv") continue;
    layer.weights->balanced = true;
    layer.bias_correction.assign(layer.weights->scales.size(), 0.01F);
  }
  infer_shapes(model);
  const Model before = apply_plan(model, plan, {});
  const train::ModelTask task(model, plan, {train::settled_recipe(options, true), {model.graph.outputs[0].name}});
  train::Trainer trainer(kOneCore);
  trainer.start(task.task());
  task.adopt(trainer.run({}, task.outcome()), plan);
  const TensorMap feed = smooth_image(0);
  const auto exact_outputs = [&](const Model& of) {
    return OrtSession(of, {.threads = 1, .optimize = false}).run(feed);
  };
  EXPECT_TRUE(outputs_match(exact_outputs(before), exact_outputs(apply_plan(model, plan, {})), 0, 0));
}

TEST_F(Training, PrunedWeightsStayZeroWithoutLabels) {
  save_model(residual_network(), folder / "float.onnx");
  save_npz(TensorMap{{"x", load_npz(options.data.path).at("x")}}, options.data.path);
  options.data.labels.clear();
  options.recipe.rate = 0.002;
  options.qat = QuantizeOptions{.effort = Effort::Fast, .refinement = {.sparsity = 0.75}};
  const TrainResult result = run("float.onnx", "qat.onnx");
  EXPECT_GT(result.best_epoch, 0);
  EXPECT_GE(std::ranges::count(to_integers(stored_weights(load_model(folder / "qat.onnx"))[1]), 0), 8 * 8 * 9 * 3 / 4);
}

TEST_F(Training, AnInterruptedRunGoesOnToTheSameWeights) {
  Model model = residual_network(-1, true);
  infer_shapes(model);
  options.recipe.epochs = 2;
  options.recipe.shift = 1;
  const TrainingRecipe recipe = train::settled_recipe(options, true);
  const train::ModelTask task(model, {}, {recipe, {model.graph.outputs[0].name}});
  std::atomic<int> reads_left = 0;
  const Dataset samples{"images", 64, [&](std::int64_t number) {
                          if (--reads_left == 0) fail_machine("The disk failed.");
                          return Sample{"image", smooth_image(number), {number % kClasses}};
                        }};
  train::Trainer trainer(kOneCore);
  const auto run_with = [&](const std::string& file) {
    train::Checkpoint checkpoint(folder / file, 1, 0);
    return train::run_epochs(trainer, task, {samples, samples, model.graph.inputs}, recipe, checkpoint);
  };
  const TrainResult whole = run_with("whole.npz");
  const TensorMap weights = trainer.run({}, task.outcome());

  reads_left = 64 * 3 + 40;  // Two validations, an epoch, and two and a half steps.
  EXPECT_EQ(error_of([&] { run_with("broken.npz"); }), "The disk failed.");
  const TrainResult resumed = run_with("broken.npz");
  EXPECT_EQ(resumed.resumed_steps, 6);
  EXPECT_EQ(resumed.epochs.back().training_loss, whole.epochs.back().training_loss);
  EXPECT_TRUE(outputs_match(weights, trainer.run({}, task.outcome()), 0, 0));
}

TEST_F(Training, BadLabelsRatesAndOptionsAreRefusedAndNothingIsWritten) {
  save_model(residual_network(), folder / "float.onnx");
  const auto error = [&] { return error_of([&] { run("float.onnx", "out.onnx"); }); };
  options.recipe = {.optimizer = Optimizer::Sgd, .rate = 1e12};
  EXPECT_TRUE(contains(error(), "Lower --rate"));
  options.classes = 2;
  EXPECT_TRUE(contains(error(), "the model has 2 classes"));
  options.qat.emplace();
  EXPECT_TRUE(contains(error(), "Train in float first"));
  EXPECT_TRUE(contains(error_of([&] { run("float.onnx", "float.onnx"); }), "would overwrite"));
  EXPECT_FALSE(std::filesystem::exists(folder / "out.onnx"));
}

TEST_F(Training, CompareMeasuresEachMethodWithAndWithoutFolding) {
  save_model(residual_network(-1, true), folder / "float.onnx");
  const CompareResult result = compare(folder / "float.onnx", {.data = options.data,
                                                               .eval_data = unseen,
                                                               .engine = kOneCore,
                                                               .effort = Effort::Fast,
                                                               .recipe = {.epochs = 1, .distill = true},
                                                               .batch = 2,
                                                               .seconds = 0.01,
                                                               .folder = folder / "models"});
  std::string rows;
  for (const ComparedModel& model : result.models) {
    rows += model.method + (model.folds_batch_norm.value_or(true) ? ", " : " unfolded, ");
    const Evaluation again = evaluate(model.file, {{unseen, kOneCore}, folder / "float.onnx"});
    EXPECT_EQ(model.evaluation.accuracy->top1, again.accuracy->top1);
    EXPECT_EQ(model.evaluation.outputs[0].sqnr_db, again.outputs[0].sqnr_db);
    EXPECT_EQ(model.batch, 2);
    EXPECT_GT(model.timing.median_ms, 0);
  }
  EXPECT_EQ(rows, "FP32, Implicit INT8, PTQ, PTQ unfolded, QAT, QAT unfolded, ");
}

TEST(Recipe, TheRateRisesAndThenFallsByItsSchedule) {
  EXPECT_NEAR(train::rate_factor(Schedule::Constant, 24, 1000), 0.5, 1e-9);
  EXPECT_NEAR(train::rate_factor(Schedule::Constant, 999, 1000), 1, 1e-9);
  EXPECT_NEAR(train::rate_factor(Schedule::Cosine, 500, 1000), 0.5, 1e-9);
  EXPECT_NEAR(train::rate_factor(Schedule::Step, 499, 1000), 1, 1e-9);
  EXPECT_NEAR(train::rate_factor(Schedule::Step, 750, 1000), 0.01, 1e-9);
}

TEST(Augmentation, MovesAndMirrorsAllChannelsAlikeInEitherLayout) {
  const Tensor image = random_tensor(DataType::Float32, {1, 3, 5, 6}, 1, 1, 2);
  std::set<std::vector<float>> seen;
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    const Tensor moved = train::augmented(image, true, 1, seed);
    const Tensor channels_last = train::augmented(transposed(image, {0, 2, 3, 1}), true, 1, seed);
    ASSERT_EQ(to_floats(transposed(moved, {0, 2, 3, 1})), to_floats(channels_last));
    ASSERT_LE(std::ranges::count(to_floats(moved), 0.0F), 3 * (5 + 6 - 1));
    seen.insert(to_floats(moved));
  }
  EXPECT_EQ(seen.size(), 2 * 3 * 3);
  EXPECT_TRUE(seen.contains(to_floats(image)));
}

}  // namespace
}  // namespace octile::testing
