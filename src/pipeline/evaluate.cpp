// The evaluate job: accuracy against labels, and distance from a reference model.

#include "octile/evaluate.h"

#include <algorithm>
#include <optional>

#include "analysis/metric.h"
#include "core/error.h"
#include "core/log.h"
#include "core/metrics.h"
#include "core/progress.h"
#include "core/tensors.h"
#include "engine/engine_file.h"
#include "pipeline/input_ranges.h"
#include "pipeline/measuring.h"
#include "pipeline/runner.h"

namespace octile {
namespace {

Session open_reference(const EvaluateOptions& options, const Graph& graph) {
  EngineOptions engine = options.engine;
  engine.float_precision = FloatPrecision::Auto;
  engine.allow_fallback = true;
  Session session = open_session(options.reference, engine);
  if (std::optional<Model> cut = cut_like(session.model(), graph)) return {std::move(*cut), engine};
  return session;
}

/// Sums up one sample after another.
class Scorer {
 public:
  /// `reference` is null if there is none.
  Scorer(const Model& model, const Model* reference, const Dataset& dataset, const std::string& pad_mask)
      : model_(model), dataset_(dataset), pad_mask_(pad_mask), inputs_(describe_inputs(model.graph.inputs)) {
    if (reference == nullptr) return;
    reference_names_ = counterparts(model.graph.outputs, reference->graph.outputs);
    similarities_.resize(reference_names_.size());
    if (!reference_names_.empty()) return;
    fail_input("Cannot compare '{}', which gives {}, with '{}', which gives {}. Compare two forms of one model.",
               model.source, specs_text(model.graph.outputs), reference->source, specs_text(reference->graph.outputs));
  }

  void add(const Sample& sample, const TensorMap& outputs, const TensorMap& reference) {
    const std::int64_t rows = rows_in(sample.feed, inputs_);
    bool scored = false;
    for (std::size_t i = 0; i < model_.graph.outputs.size(); ++i) {
      const auto found = outputs.find(model_.graph.outputs[i].name);
      if (found == outputs.end()) continue;
      const Tensor& value = found->second;
      const Tensor* expected =
          compares() && reference.contains(reference_names_[i]) ? &reference.at(reference_names_[i]) : nullptr;
      if (expected) compare(i, sample.feed, value, *expected);
      if (scored || !holds_class_scores(value, rows)) continue;
      scored = true;
      if (expected) agreement_.add(*expected, value);
      if (!sample.labels.empty()) score(sample, rows, value, expected);
    }
    if (!scored && !compares()) {
      fail_input(
          "Cannot measure the accuracy of '{}': none of its outputs, {}, has one score for each class. Give "
          "--reference to measure its distance from the float model.",
          model_.source, specs_text(model_.graph.outputs));
    }
  }

  [[nodiscard]] Evaluation result() const {
    Evaluation result{.samples = dataset_.size};
    if (accuracy_.samples > 0) result.accuracy = {accuracy_.top1(), accuracy_.top5()};
    if (difference_.samples > 0) {
      result.reference_accuracy = {reference_accuracy_.top1(), reference_accuracy_.top5()};
      result.top1_difference = {difference_.value(), difference_.interval().first, difference_.interval().second};
    }
    if (agreement_.decisions > 0) result.agreement = agreement_.fraction();
    for (std::size_t i = 0; i < similarities_.size(); ++i) {
      result.outputs.push_back({model_.graph.outputs[i].name, similarities_[i].cosine(), similarities_[i].sqnr_db()});
    }
    return result;
  }

  /// Says where the accuracy is probably not what the user means to measure.
  void warn_of_doubts() const {
    if (accuracy_.samples == 0) return;
    if (accuracy_.samples < dataset_.size)
      warn("Only {} of the {} samples have labels.", accuracy_.samples, dataset_.size);
    const double best = std::max(accuracy_.top1(), reference_accuracy_.top1());
    if (dataset_.class_folders > 0 && dataset_.class_folders != classes_) {
      warn(
          "The labels are the positions of the {} folders in '{}', but the model has {} classes. Name the folders by "
          "class index, or give a 'file label' list.",
          dataset_.class_folders, dataset_.source, classes_);
    } else if (accuracy_.samples >= 50 && classes_ > 2 && best < 0.01 + 1.5 / static_cast<double>(classes_)) {
      warn(
          "Top-1 is near chance. Check the preprocessing, and that the labels count the classes as the model does "
          "(see --label-offset).");
    }
  }

 private:
  [[nodiscard]] bool compares() const { return !reference_names_.empty(); }

  void compare(std::size_t output, const TensorMap& feed, const Tensor& value, const Tensor& expected) {
    const TensorSpec& spec = model_.graph.outputs[output];
    if (is_static(spec) && value.size() != expected.size()) {
      fail_input(
          "Cannot compare the output '{}': its shape is {}, but the reference's is {}. Compare two forms of one model.",
          spec.name, shape_text(value.shape()), shape_text(expected.shape()));
    }
    similarities_[output].add(without_padding(expected, feed, pad_mask_), without_padding(value, feed, pad_mask_));
  }

  void score(const Sample& sample, std::int64_t rows, const Tensor& value, const Tensor* expected) {
    if (std::ssize(sample.labels) != rows) {
      fail_input("'{}' has {} labels for {} rows. Give one for each.", sample.name, sample.labels.size(), rows);
    }
    classes_ = class_count(value.shape());
    const std::vector<float> scores = to_floats(value);
    const std::vector<float> reference =
        expected && expected->size() == value.size() ? to_floats(*expected) : std::vector<float>();
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t label = sample.labels[row];
      if (label < 0 || label >= classes_) {
        fail_input(
            "'{}' has the label {}, but the model's classes run from 0 to {}. Check the labels; if they count "
            "from 1, give --label-offset -1.",
            sample.name, label, classes_ - 1);
      }
      const auto own = std::span(scores).subspan(row * classes_, classes_);
      accuracy_.add(own, label);
      if (reference.empty()) continue;
      const auto theirs = std::span(reference).subspan(row * classes_, classes_);
      reference_accuracy_.add(theirs, label);
      difference_.add(top_class(theirs) == label, top_class(own) == label);
    }
  }

  const Model& model_;
  const Dataset& dataset_;
  const std::string& pad_mask_;
  std::vector<Input> inputs_;
  std::vector<std::string> reference_names_;  ///< For each of the model's outputs.
  std::vector<Similarity> similarities_;      ///< The same.
  std::int64_t classes_ = 0;
  Accuracy accuracy_;
  Accuracy reference_accuracy_;
  PairedDifference difference_;
  Agreement agreement_;
};

Evaluation evaluate_in(Session session, const EvaluateOptions& options) {
  const Graph& graph = session.model().graph;
  check_pad_mask(session.model(), options.pad_mask);
  std::optional<Session> reference;
  if (!options.reference.empty()) reference = open_reference(options, graph);

  std::map<std::string, std::string> metadata = session.model().metadata;
  if (reference) metadata.insert(reference->model().metadata.begin(), reference->model().metadata.end());
  const Dataset dataset = open_dataset(options.data, graph.inputs, metadata);
  if (!reference && dataset.read(0).labels.empty()) {
    fail_input(
        "There is nothing to measure: '{}' has no labels. Give class sub-folders, a 'file label' list or "
        "--labels; or give --reference to compare with the float model.",
        dataset.source);
  }
  const std::int64_t batch_size = choose_batch(session, dataset, options.data, options.batch);

  BatchRunner runner(session, graph.inputs, options.data);
  std::optional<BatchRunner> reference_runner;
  if (reference) reference_runner.emplace(*reference, graph.inputs, options.data);
  Scorer scorer(session.model(), reference ? &reference->model() : nullptr, dataset, options.pad_mask);
  InputRangeCheck ranges(graph, options.pad_mask);
  {
    Progress progress("Evaluating", dataset.size);
    for_each_batch(dataset, graph.inputs, batch_size, options.engine.threads, [&](const Batch& batch) {
      const std::vector<TensorMap> outputs = runner.run(batch);
      const auto expected = reference ? reference_runner->run(batch) : std::vector<TensorMap>(outputs.size());
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        scorer.add(batch.samples[i], outputs[i], expected[i]);
        ranges.add(batch.samples[i].feed);
      }
      progress.advance(std::ssize(outputs));
    });
  }
  for (const std::string& sentence : ranges.warnings()) warn("{}", sentence);
  scorer.warn_of_doubts();
  return scorer.result();
}

}  // namespace

Evaluation evaluate(const std::filesystem::path& model, const EvaluateOptions& options) {
  return evaluate_in(open_session(model, options.engine), options);
}

Evaluation evaluate_unsaved(Model model, const std::filesystem::path& file, const EvaluateOptions& options) {
  model.source = file.string();
  return evaluate_in(Session(std::move(model), options.engine), options);
}

}  // namespace octile
