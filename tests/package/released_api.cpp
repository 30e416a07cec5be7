// Uses every released name of include/octile, as a user's program might, and links against the shared library. It must
// keep compiling: add to it, but change nothing. Fields are given in their order, which is part of the promise.

#include <octile/analyze.h>
#include <octile/calibrator.h>
#include <octile/evaluate.h>
#include <octile/generator.h>
#include <octile/quantize.h>
#include <octile/train.h>
#include <octile/version.h>

namespace {

using namespace octile;

template <typename... Values>
void use(const Values&... /*values*/) {}

void tensors() {
  Tensor zeros(DataType::Float32, Shape{2});
  const Tensor borrowed(DataType::Float32, {2}, std::shared_ptr<void>());
  use(Tensor(), Tensor::from<float>({1}, {1}), Tensor::copy_of(data_type_of<float>(), {0}, {}), zeros.type(),
      zeros.shape(), zeros.size(), zeros.byte_size(), zeros.data(), zeros.values<float>(), borrowed.values<float>(),
      zeros.clone(), zeros.reshaped({1, 2}));
  using enum DataType;
  use(Unknown, Float32, UInt8, Int8, UInt16, Int16, Int32, Int64, String, Bool, Float16, Float64, UInt32, UInt64,
      BFloat16);
  use(TensorSpec{.name = "x", .type = Float32, .has_rank = true, .shape = {-1}, .dim_names = {"batch"}});
}

EngineOptions engine_options() {
  use(FloatPrecision::Auto, FloatPrecision::Fp32);
  return {.device = "cpu",
          .threads = 1,
          .float_precision = FloatPrecision::Fp16,
          .kernels = "auto",
          .allow_fallback = true,
          .operator_libraries = {"a.so"}};
}

DataOptions data_options() {
  return {.path = "data",
          .preprocess = "imagenet",
          .shapes = {{"x", {1}}},
          .dims = {{"seq", 8}},
          .labels = "y",
          .label_offset = 1,
          .states = {"a:b"},
          .max_samples = 1,
          .seed = 1};
}

void generating() {
  Generator generator("export", GeneratorOptions{.engine = engine_options(), .context = 64, .cache_bits = 8});
  const GenerationOptions options{.max_new_tokens = 8,
                                  .temperature = 1,
                                  .top_k = 4,
                                  .top_p = 1,
                                  .seed = 1,
                                  .stop_tokens = Tokens{2},
                                  .suppressed_tokens = Tokens{3},
                                  .suppressed_first_tokens = Tokens{4}};
  generator.start({Prompt{.tokens = {1}, .source = Tensor()}}, options);
  if (const std::optional<NewToken> made = generator.next()) use(made->sequence, made->token);
  use(generator.device(), generator.context(), generator.source(), generator.generate({{.tokens = {1}}}));
}

void running() {
  Engine engine("m.onnx", engine_options());
  const TensorMap outputs = engine.run({{"x", Tensor()}});
  const std::optional<ShapeMap> shapes = engine.output_shapes({{"x", {1}}});
  const DeviceTensorMap on_device{{"x", DeviceTensor{.data = nullptr, .shape = {1}}}};
  engine.enqueue(on_device, on_device);
  engine.enqueue(on_device, on_device, nullptr);
  engine.save("m.engine");
  engine = engine.new_context();
  use(outputs, shapes, engine.inputs(), engine.outputs(), engine.device(), Engine("m.onnx"));

  const RunResult result = run_model("m.onnx", "o.npz", {.data = data_options(), .engine = {}, .batch = 1});
  use(result.samples, result.arrays);
}

void evaluating() {
  EvaluateOptions options;
  options.reference = "m.onnx";
  options.pad_mask = "mask";
  const Evaluation result = evaluate("q.onnx", options);
  use(options.data, options.engine, options.batch, result.samples, result.accuracy, result.reference_accuracy,
      result.top1_difference, result.agreement, result.outputs);
  use(ClassAccuracy{.top1 = 0, .top5 = 0}, Estimate{.value = 0, .low = 0, .high = 0},
      OutputDistance{.name = "y", .cosine = 1, .sqnr_db = 0});
}

void quantizing() {
  const RefinementOptions refinement{.weight_bits = 8,
                                     .activation_bits = 8,
                                     .rounding = Rounding::Auto,
                                     .steps = 1,
                                     .sparsity = 0.5,
                                     .two_of_four = false,
                                     .reestimate_batch_norm = false,
                                     .cache_mb = 1};
  const Budget budget{.max_drop = 1, .metric = "top1", .score = [](const std::filesystem::path&, BudgetPhase phase) {
                        return phase == BudgetPhase::Search ? 1.0 : 0.0;
                      }};
  const QuantizeResult result = quantize("m.onnx", "q.onnx",
                                         {.data = {},
                                          .eval_data = {},
                                          .engine = {},
                                          .target = "ort",
                                          .calibrator = "mse",
                                          .effort = Effort::Fast,
                                          .refinement = refinement,
                                          .keep_float = {"a"},
                                          .overrides = {"a=float"},
                                          .config = "c",
                                          .plan = "p",
                                          .from_cache = "c",
                                          .statistics = "s",
                                          .outputs = {"y"},
                                          .pad_mask = "m",
                                          .batch = 1,
                                          .fold_batch_norm = true,
                                          .budget = budget,
                                          .tune_for = "cpu",
                                          .report = true});
  use(Effort::Default, Effort::Max, BudgetPhase::Confirm, Rounding::Nearest, Rounding::Gptq, Rounding::AdaRound,
      Rounding::Brecq, Rounding::QDrop);
  use(result.passed, result.samples, result.check_samples, result.checked_on, result.outputs, result.int8_mac_share,
      result.int8_layers, result.float_layers, result.float_bytes, result.quantized_bytes, result.evaluation,
      result.budget, result.tuning, result.files, result.notes, result.warnings);
  use(
      OutputQuality{
          .name = "y", .cosine = 1, .sqnr_db = 0, .worst_slice = "", .worst_slice_sqnr_db = 0, .collapsed = false},
      FloatLayer{.name = "a", .reason = ""},
      BudgetResult{.met = true, .metric = "", .max_drop = 0, .drop = 0, .samples = 0, .evaluations = 0, .summary = ""},
      TuningResult{
          .device = "", .float_engine = "", .float_ms = 0, .int8_ms = 0, .chosen_ms = 0, .flags = "", .summary = ""});
}

void analyzing() {
  const Analysis result = analyze("m.onnx", "q.onnx", {.data = {}, .engine = {}, .plan = "p", .pad_mask = "m"});
  const LayerAnalysis& layer = result.layers.at(0);
  use(result.samples, result.effect_samples, result.notes, layer.name, layer.op, layer.own_sqnr_db, layer.own_cosine,
      layer.weights_sqnr_db, layer.total_sqnr_db, layer.total_cosine, layer.effect, layer.clipped_share,
      layer.outlier_channels, layer.cause, layer.remedy, LayerEffect{.output_sqnr_db = 0, .share = 0});
}

void training() {
  const TrainingRecipe recipe{.epochs = 1,
                              .batch = 1,
                              .optimizer = Optimizer::Auto,
                              .schedule = Schedule::Cosine,
                              .rate = 1,
                              .weight_decay = 0,
                              .label_smoothing = 0,
                              .flip = true,
                              .shift = 1,
                              .seed = 1,
                              .distill = true,
                              .fixed_scales = true};
  const TrainResult result = train_model("m.onnx", "t.onnx",
                                         {.data = {},
                                          .validation_data = {},
                                          .engine = {},
                                          .recipe = recipe,
                                          .fresh = true,
                                          .classes = 2,
                                          .qat = QuantizeOptions(),
                                          .checkpoint_seconds = 1});
  use(Optimizer::Sgd, Optimizer::Adam, Schedule::Step, Schedule::Constant, result.device, result.samples,
      result.validation_samples, result.epochs, result.best_epoch, result.resumed_steps, result.quantized,
      EpochResult{.training_loss = 0, .validation_loss = 0, .validation_top1 = 0});
}

struct OwnCalibrator : Int8Calibrator {
  void feed(const std::vector<TensorSpec>& /*inputs*/, const BatchConsumer& consume) override {
    consume(BatchOf<Tensor>::inputs({}));
  }
  CalibrationAlgorithm algorithm() override { return CalibrationAlgorithm::Legacy; }
  std::string read_cache() override { return ""; }
  void write_cache(const std::string& /*text*/) override {}
  std::filesystem::path cache_file() override { return {}; }
};

void compiling() {
  OwnCalibrator calibrator;
  const CalibratorOptions options{.cache = "c", .use_cache = true, .algorithm = CalibrationAlgorithm::Auto};
  const CompileSettings settings{.input_shapes = {{1}},
                                 .precision = Precision::Int8,
                                 .workspace_limit = 1,
                                 .calibrator = &calibrator,
                                 .keep_float = {"a"},
                                 .engine = {}};
  const std::vector<ChainedLayer> layers{{.op = "Relu", .constants = {}, .attributes = {{"alpha", 1.0F}}}};
  use(make_int8_calibrator([](const BatchConsumer&) {}, options), make_int8_calibrator(std::vector<Tensor>()),
      make_int8_calibrator(std::vector<std::vector<Tensor>>(), options), make_int8_cache_calibrator("c"),
      compile(std::filesystem::path("m.onnx"), settings), compile(layers, settings));
  use(CalibrationAlgorithm::Entropy, CalibrationAlgorithm::Entropy2, CalibrationAlgorithm::MinMax, Precision::Fp32,
      Precision::Fp16);
}

}  // namespace

int main() {
  use(&tensors, &generating, &running, &evaluating, &quantizing, &analyzing, &training, &compiling,
      Error::Kind::Machine);
  try {
    const Engine engine("missing.onnx");
  } catch (const Error& error) {
    return error.kind() == Error::Kind::BadInput && !version().empty() ? 0 : 1;
  }
  return 1;
}
