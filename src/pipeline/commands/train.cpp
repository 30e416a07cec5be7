// The train job: training in float, and training a quantized model as the last stage of the quantize job.

#include "octile/train.h"

#include <algorithm>
#include <atomic>

#include "core/collective.h"
#include "core/error.h"
#include "core/hash.h"
#include "core/log.h"
#include "core/machine.h"
#include "core/parallel.h"
#include "core/progress.h"
#include "core/tensors.h"
#include "data/data_files.h"
#include "graph/defaults.h"
#include "graph/model_files.h"
#include "graph/onnx_io.h"
#include "graph/simplify.h"
#include "graph/widening.h"
#include "pipeline/commands/train.h"
#include "pipeline/publication.h"
#include "pipeline/quantize/refinements.h"
#include "pipeline/quantize/stages.h"
#include "pipeline/samples.h"
#include "quant/model/preparation.h"
#include "quant/plan/qdq_writer.h"
#include "train/epochs.h"
#include "train/recipe.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kCalibrationSamples = 512;
constexpr std::int64_t kMostValidationSamples = 5000;

std::uint64_t hash_of(const Sample& sample, std::uint64_t seed) {
  return hash_bytes(std::as_bytes(std::span(sample.labels)), hash_tensors(sample.feed, seed));
}

/// Some samples from all over the data, and how many there are. Stored checkpoints have this in their keys.
std::uint64_t hash_of(const Dataset& dataset, std::uint64_t seed) {
  constexpr std::int64_t kRead = 64;
  std::uint64_t hash = train::seed_for(seed, dataset.size);
  for (std::int64_t i = 0; i < std::min(kRead, dataset.size); ++i)
    hash = hash_of(dataset.read(i * dataset.size / std::min(kRead, dataset.size)), hash);
  return hash;
}

/// Of every sample and label, with its position. Each process reads its share.
std::uint64_t hash_of_all(const train::TrainingData& data, int threads) {
  const Share share = own_share(data.training.size + data.validation.size);
  std::atomic<std::uint64_t> own = 0;
  Progress progress("Reading", share.end - share.begin);
  for_each_in_parallel(share.end - share.begin, threads, [&](std::int64_t item, int) {
    const std::int64_t position = share.begin + item;
    const std::int64_t beyond = position - data.training.size;
    own += hash_of(beyond < 0 ? data.training.read(position) : data.validation.read(beyond), position);
    progress.advance();
  });
  std::uint64_t sum = 0;
  for (const std::string& part : world().all_gather(std::to_string(own))) sum += std::stoull(part);
  return sum;
}

class TrainJob {
 public:
  TrainJob(fs::path source, fs::path output, const TrainOptions& options)
      : source_(std::move(source)),
        output_(std::move(output)),
        options_(options),
        model_(load_model_feeding(source_, array_names(options.data)).model) {
    require_float_model(model_);
    all_ = open_samples(options.data, model_, options.engine, true);
    recipe_ = train::settled_recipe(options, !all_.read(0).labels.empty());
    for (const auto& [key, value] : all_.metadata) model_.metadata[key] = value;
    split_data();
    data_hash_ = hash_of_all(data_, resolve_threads(options.engine.threads));
  }

  TrainResult run(const std::optional<Request>& qat) && {
    qat ? train_quantized(*qat) : train_in_float();
    checkpoint_->remove();
    return std::move(result_);
  }

 private:
  void split_data() {
    data_ = {all_, {}, model_.graph.inputs, resolve_threads(options_.engine.threads)};
    if (!options_.validation_data.path.empty()) {
      data_.validation = open_samples(options_.validation_data, model_, options_.engine, true);
      return;
    }
    if (all_.size < 2)
      fail_input("Cannot train on '{}': one sample leaves none to validate on. Give more.", all_.source);
    const std::vector<std::int64_t> order = train::shuffled(all_.size, recipe_.seed);
    const std::int64_t kept_out = std::min(ceil_div(all_.size, 20), kMostValidationSamples);
    data_.validation = subset_of(all_, std::span(order).first(kept_out));
    data_.training = subset_of(all_, std::span(order).subspan(kept_out));
  }

  /// Adds the recipe and the data to a checkpoint's key.
  [[nodiscard]] std::uint64_t key_of(std::uint64_t origin) const {
    const TrainingRecipe& r = recipe_;
    const std::string recipe =
        formatted("{} {} {} {} {} {} {} {} {} {} {} {}", r.epochs, r.batch, static_cast<int>(r.optimizer),
                  static_cast<int>(r.schedule), r.rate, *r.weight_decay, r.label_smoothing, r.flip, r.shift, r.seed,
                  r.distill, r.fixed_scales);
    return hash_of(data_.validation, hash_of(data_.training, hash_text(recipe, origin)));
  }

  /// Trains `model` as `plan` quantizes it, and returns its outputs on each of `batches`.
  std::vector<TensorMap> fit(const Model& model, const train::ModelTaskOptions& settings, Plan& plan,
                             std::span<const Batch> batches = {}) {
    const train::ModelTask task(model, plan, settings);
    train::Trainer trainer(options_.engine);
    result_ = train::run_epochs(trainer, task, data_, settings.recipe, *checkpoint_);
    task.adopt(trainer.run({}, task.outcome()), plan);
    std::vector<TensorMap> results;
    for (const Batch& batch : batches) results.push_back(trainer.run(batch.feed, settings.outputs));
    return results;
  }

  void train_in_float() {
    // Of the model as given, as the graph that is made of it may change from release to release.
    const std::uint64_t key =
        key_of(hash_graph(model_.graph, hash_text(formatted("{} {}", options_.fresh, options_.classes))));
    require_agreement(key, "the model, the data or the options");
    checkpoint_.emplace(train::checkpoint_file(output_), key, options_.checkpoint_seconds, data_hash_);
    widen_to_float32(model_.graph);
    simplify(model_, evaluate_constants, {.fold_batch_norm = false});
    if (options_.classes > 0) train::replace_classifier(model_, options_.classes, recipe_.seed);
    if (options_.fresh) train::reinitialize(model_.graph, recipe_.seed);
    infer_shapes(model_);
    Plan plan;
    fit(model_, {recipe_, {model_.graph.outputs.at(0).name}}, plan);
    if (!is_first_rank()) return;
    FileSet files;
    save_model(planned_float_model(model_, plan), output_);
    for (const std::string& warning : publish(files, {.output = output_, .inputs = model_files(source_)}))
      warn("{}", warning);
  }

  void train_quantized(const Request& request) {
    Workbench bench = prepare(request, read_float_model(request));
    if (!bench.testbed.pinned.empty()) {
      fail_input(
          "Cannot train '{}': the trainer cannot go through '{}', which is selected, drawn or a rounded size. Train "
          "the parts before and after it as two models.",
          source_.string(), bench.testbed.pinned.front().name);
    }
    auto [checkpoint, candidate] =
        open_checkpoint(request, bench, search(request, bench), train::checkpoint_file(output_), key_of(0),
                        options_.checkpoint_seconds, data_hash_);
    checkpoint_ = std::move(checkpoint);
    train::ModelTaskOptions settings{recipe_, bench.testbed.judged, request.prunes()};
    settings.recipe.fixed_scales =
        recipe_.fixed_scales || bench.target.activations.power_of_two || bench.target.weights.power_of_two;
    // Training moves the model away from the float one, so the check compares with what was trained instead.
    References& references = bench.examination.references;
    references.results = fit(candidate.basis->model, settings, candidate.plan, references.batches);
    references.stream.reset();
    bench.examination.kind = "samples, against the model as it was trained";
    candidate.judged.clear();
    candidate = with_records(request, bench, meet_users_goals(request, bench, std::move(candidate)));
    result_.quantized = publish(request, bench, candidate, check(request, bench, candidate));
  }

  fs::path source_;
  fs::path output_;
  const TrainOptions& options_;
  Model model_;
  Dataset all_;
  TrainingRecipe recipe_;
  train::TrainingData data_;
  std::uint64_t data_hash_ = 0;
  std::optional<train::Checkpoint> checkpoint_;
  TrainResult result_;
};

}  // namespace

DataOptions calibration_part(DataOptions data) {
  data.labels.clear();
  if (data.max_samples == 0 && data.states.empty()) data.seed = data.seed.value_or(0);
  data.max_samples = data.max_samples == 0 ? kCalibrationSamples : std::min(data.max_samples, kCalibrationSamples);
  return data;
}

TrainResult train_model(const fs::path& model, const fs::path& output, const TrainOptions& options) {
  train::require_trainer();
  require_agreement(hash_text(fs::absolute(output).string()), "their output");
  std::optional<Request> qat;
  if (options.qat) {
    QuantizeOptions quantizing = *options.qat;
    quantizing.engine = options.engine;
    quantizing.data = calibration_part(options.data);
    quantizing.eval_data = {};
    qat = parse_request(model, output, quantizing);
    if (qat->packs) fail_input("Cannot train with weights alone in few bits. Give activations 8 bits too, as in w4a8.");
  }
  std::vector<fs::path> outputs = qat ? outputs_of(*qat) : with_external_data(output);
  outputs.push_back(train::checkpoint_file(output));
  JobInputs inputs{model, options.engine, {options.data, options.validation_data}};
  if (qat) inputs.files = inputs_of(*qat).files;
  check_outputs(outputs, inputs);
  return TrainJob(model, output, options).run(qat);
}

}  // namespace octile
