#include "pipeline/commands/compare.h"

#include <algorithm>
#include <functional>

#include "core/log.h"
#include "graph/onnx_io.h"
#include "pipeline/commands/train.h"
#include "pipeline/quantize/stages.h"
#include "pipeline/samples.h"
#include "quant/model/preparation.h"
#include "train/trainer.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

class CompareJob {
 public:
  CompareJob(const fs::path& source, const CompareOptions& options) : source_(source), options_(options) {}

  CompareResult run() && {
    const Model model = load_model(source_);
    require_float_model(model);
    fs::create_directories(options_.folder);
    check_files();
    static_cast<void>(open_samples(options_.data, model, options_.engine));  // Refuses bad data before any work.
    const Session session(model, options_.engine);
    result_.device = session.device_description();

    measure({"FP32", {}, source_}, FloatPrecision::Fp32);
    if (session.on_gpu()) {
      measure({"FP16", {}, source_}, FloatPrecision::Fp16);
    } else {
      result_.notes.emplace_back("FP16 needs a GPU.");
    }
    add_implicit(session.on_gpu() && options_.engine.device == "auto" ? "cuda"
                 : session.on_gpu()                                   ? options_.engine.device
                                                                      : "cpu");

    std::vector<std::optional<bool>> foldings{true, false};
    if (std::ranges::none_of(model.graph.nodes, [](const Node& node) { return node.is("BatchNormalization"); })) {
      foldings = {std::nullopt};
      result_.notes.emplace_back(
          "The model has no BatchNormalization nodes to keep. Its exporter may have folded them.");
    }
    for (const std::optional<bool> folds : foldings) add_ptq(folds);
    if (!options_.trains) return std::move(result_);
    if (const auto obstacle = train::why_no_trainer()) {
      result_.notes.push_back("QAT is left out. " + *obstacle);
    } else {
      for (const std::optional<bool> folds : foldings) add_qat(folds);
    }
    return std::move(result_);
  }

 private:
  [[nodiscard]] fs::path file_for(const std::string& stem, bool keeps_norms) const {
    return options_.folder / (stem + (keeps_norms ? "-batch-norm.onnx" : ".onnx"));
  }

  void check_files() const {
    for (const char* stem : {"implicit", "ptq", "qat"}) {
      for (const bool keeps_norms : {false, true}) {
        check_outputs(outputs_of(parse_request(source_, file_for(stem, keeps_norms), {.data = options_.data})),
                      {source_, options_.engine, {options_.data, options_.eval_data}});
      }
    }
  }

  [[nodiscard]] QuantizeOptions quantize_options(std::optional<bool> folds) const {
    QuantizeOptions options{.data = calibration_part(options_.data),
                            .engine = options_.engine,
                            .effort = options_.effort,
                            .refinement = options_.refinement};
    options.fold_batch_norm = folds.value_or(true);
    options.report = false;
    return options;
  }

  void add_implicit(const std::string& device) {
    QuantizeOptions options = quantize_options({});
    options.refinement = {};
    options.tune_for = device;
    add("Implicit INT8", {}, "implicit", [&](const fs::path& file) { return quantize(source_, file, options); });
  }

  void add_ptq(std::optional<bool> folds) {
    add("PTQ", folds, "ptq", [&](const fs::path& file) { return quantize(source_, file, quantize_options(folds)); });
  }

  void add_qat(std::optional<bool> folds) {
    TrainOptions options{
        .data = options_.data, .engine = options_.engine, .recipe = options_.recipe, .qat = quantize_options(folds)};
    add("QAT", folds, "qat", [&](const fs::path& file) {
      const TrainResult trained = train_model(source_, file, options);
      QuantizeResult made = trained.quantized.value();
      if (trained.best_epoch == 0)
        made.warnings.emplace_back("No epoch did better on the validation samples, so this is PTQ's model.");
      return made;
    });
  }

  /// A method that does not suit the model leaves a note, and the other rows stand.
  void add(const std::string& method, std::optional<bool> folds, const std::string& stem,
           const std::function<QuantizeResult(const fs::path&)>& make) {
    const bool keeps_norms = !folds.value_or(true);
    const std::string title = method + (keeps_norms ? " with BatchNorm" : "");
    const fs::path file = file_for(stem, keeps_norms);
    note("== {}", title);
    try {
      const QuantizeResult made = make(file);
      for (const std::string& warning : made.warnings) result_.notes.push_back(formatted("{}: {}", title, warning));
      const bool wants_half = made.tuning && made.tuning->flags.find("fp16") != std::string::npos;
      measure({method, folds, made.files.front()}, wants_half ? FloatPrecision::Fp16 : options_.engine.float_precision);
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::BadInput || method == "PTQ") throw;
      result_.notes.push_back(formatted("{} is left out. {}", title, error.what()));
    }
  }

  void measure(ComparedModel row, FloatPrecision precision) {
    EngineOptions engine = options_.engine;
    engine.float_precision = precision;
    row.evaluation = evaluate(row.file, {{options_.eval_data, engine}, source_});
    Session session(load_model(row.file), engine);
    const TensorMap feed = example_feed(options_.eval_data, session.model(), options_.batch);
    row.batch = samples_in(feed, session.model().graph);
    row.timing = session.bench(feed, options_.seconds);
    result_.models.push_back(std::move(row));
  }

  const fs::path& source_;
  const CompareOptions& options_;
  CompareResult result_;
};

}  // namespace

CompareResult compare(const fs::path& model, const CompareOptions& options) { return CompareJob(model, options).run(); }

}  // namespace octile
