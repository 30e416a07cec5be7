// The evaluate job: accuracy against labels, and distance from a reference model.

#include "octile/evaluate.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "analysis/metric.h"
#include "core/error.h"
#include "core/log.h"
#include "core/metrics.h"
#include "core/progress.h"
#include "core/tensors.h"
#include "data/array.h"
#include "data/data_files.h"
#include "engine/engine_file.h"
#include "pipeline/class_scores.h"
#include "pipeline/input_ranges.h"
#include "pipeline/measuring.h"
#include "pipeline/records.h"
#include "pipeline/runner.h"
#include "pipeline/samples.h"
#include "quant/statistics/sample_sets.h"

namespace octile {
namespace {

Session open_reference(const EvaluateOptions& options, const Graph& graph) {
  EngineOptions engine = options.engine;
  engine.float_precision = FloatPrecision::Auto;
  engine.allow_fallback = true;
  Session session = open_session(options.reference, engine, input_names(graph));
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
    if (!std::exchange(started_, true)) choose_scores(sample, rows, outputs);
    for (std::size_t i = 0; i < model_.graph.outputs.size(); ++i) {
      const auto found = outputs.find(model_.graph.outputs[i].name);
      if (found == outputs.end()) continue;
      const Tensor& value = found->second;
      const Tensor* expected =
          compares() && reference.contains(reference_names_[i]) ? &reference.at(reference_names_[i]) : nullptr;
      if (expected) compare(i, sample.feed, value, *expected);
      if (i != scores_ || !holds_class_scores(value, rows)) continue;
      if (expected) agreement_.add(*expected, value);
      if (!sample.labels.empty()) score(sample, rows, value, expected);
    }
  }

  [[nodiscard]] Evaluation result() const {
    Evaluation result{.samples = dataset_.size};
    if (accuracy_.samples > 0) result.accuracy = {accuracy_.top1(), accuracy_.top5()};
    if (difference_.samples > 0) {
      result.reference_accuracy = {reference_accuracy_.top1(), reference_accuracy_.top5()};
      result.top1_difference = {difference_.value(), difference_.interval().first, difference_.interval().second};
    }
    const Agreement& agreement = agreement_.decisions > 0 ? agreement_ : text_agreement_;
    if (agreement.decisions > 0) result.agreement = agreement.fraction();
    for (std::size_t i = 0; i < similarities_.size(); ++i) {
      const TensorSpec& output = model_.graph.outputs[i];
      if (output.type == DataType::String) continue;
      result.outputs.push_back({output.name, similarities_[i].cosine(), similarities_[i].sqnr_db()});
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
      return;
    }
    const std::int64_t hits = std::max(accuracy_.top1_hits, reference_accuracy_.top1_hits);
    const auto* const shifted = std::ranges::max_element(shifted_hits_);
    if (classes_ > 2 && *shifted > 2 * hits + accuracy_.samples / 4) {
      warn(
          "The model picks the class {} the label in {} of {} samples, and the label itself in {}. Check that the "
          "labels count as the model does (see --label-offset).",
          shifted == shifted_hits_.data() ? "before" : "after", *shifted, accuracy_.samples, hits);
    } else if (accuracy_.samples > 2 && best < std::min(0.01 + 1.5 / static_cast<double>(classes_), 0.55)) {
      warn(
          "Top-1 is near chance. Check the preprocessing, and that the labels count the classes as the model does "
          "(see --label-offset).");
    }
  }

 private:
  [[nodiscard]] bool compares() const { return !reference_names_.empty(); }

  /// Takes the first of the outputs that are likeliest to score classes.
  void choose_scores(const Sample& sample, std::int64_t rows, const TensorMap& outputs) {
    std::optional<ScoresClasses> best;
    std::int64_t classes = 0;
    for (std::size_t i = 0; i < model_.graph.outputs.size(); ++i) {
      const auto found = outputs.find(model_.graph.outputs[i].name);
      if (found == outputs.end() || !holds_class_scores(found->second, rows)) continue;
      const ScoresClasses verdict = scores_classes(model_, found->first, class_count(found->second.shape()));
      if (best && verdict <= *best) continue;
      best = verdict;
      classes = class_count(found->second.shape());
      scores_ = i;
    }
    if (!best && !compares()) {
      fail_input(
          "Cannot measure the accuracy of '{}': none of its outputs, {}, has one score for each class. Give "
          "--reference to measure its distance from the float model.",
          model_.source, specs_text(model_.graph.outputs));
    }
    // Labels say that there are classes, unless they are only folders by which the samples were tidied.
    const bool labelled = !sample.labels.empty() && (dataset_.class_folders == 0 || dataset_.class_folders == classes);
    if (!best || best == ScoresClasses::Yes || labelled || !compares()) return;
    if (best == ScoresClasses::Perhaps) {
      note("Leaving out the agreement: nothing shows that '{}' scores classes. Give labels if it does.",
           model_.graph.outputs[*scores_].name);
    }
    scores_.reset();
  }

  void compare(std::size_t output, const TensorMap& feed, const Tensor& value, const Tensor& expected) {
    const TensorSpec& spec = model_.graph.outputs[output];
    if (is_static(spec) && value.size() != expected.size()) {
      fail_input(
          "Cannot compare the output '{}': its shape is {}, but the reference's is {}. Compare two forms of one model.",
          spec.name, shape_text(value.shape()), shape_text(expected.shape()));
    }
    if (value.type() == DataType::String && expected.type() == DataType::String) {
      ++text_agreement_.decisions;
      text_agreement_.equal += std::ranges::equal(strings_of(value), strings_of(expected)) ? 1 : 0;
      return;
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
      if (const std::int64_t shift = top_class(own) - label; std::abs(shift) == 1) ++shifted_hits_[shift > 0 ? 1 : 0];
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
  bool started_ = false;
  std::optional<std::size_t> scores_;  ///< The output that scores classes.
  std::int64_t classes_ = 0;
  std::array<std::int64_t, 2> shifted_hits_{};  ///< How often the class before the label wins, and the one after.
  Accuracy accuracy_;
  Accuracy reference_accuracy_;
  PairedDifference difference_;
  Agreement agreement_;
  Agreement text_agreement_;
};

Evaluation evaluate_in(Session session, const EvaluateOptions& options) {
  const Graph& graph = session.model().graph;
  std::optional<Session> reference;
  if (!options.reference.empty()) reference = open_reference(options, graph);

  // Either of the two may be the one that remembers how both are fed.
  Model fed = session.model();
  if (reference) fed.metadata.merge(records_of(reference->model()));
  const std::string pad_mask = pad_mask_of(fed, options.pad_mask);
  const Dataset dataset = open_data(options.data, fed, options.engine, true);
  if (!reference && dataset.read(0).labels.empty()) {
    fail_input(
        "There is nothing to measure: '{}' has no labels. {} Or give --reference to compare with the float model.",
        dataset.source,
        dataset.why_unlabelled.empty() ? "Give class sub-folders, a 'file label' list or --labels."
                                       : dataset.why_unlabelled);
  }
  const std::int64_t batch_size = choose_batch(session, dataset, options.data, options.batch);

  BatchRunner runner(session, graph.inputs, options.data);
  std::optional<BatchRunner> reference_runner;
  if (reference) reference_runner.emplace(*reference, graph.inputs, options.data);
  Scorer scorer(fed, reference ? &reference->model() : nullptr, dataset, pad_mask);
  InputRangeCheck ranges(session.model(), pad_mask);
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
  return evaluate_in(open_session(model, options.engine, array_names(options.data)), options);
}

Evaluation evaluate_unsaved(Model model, const std::filesystem::path& file, const EvaluateOptions& options) {
  model.source = file.string();
  return evaluate_in(Session(std::move(model), options.engine), options);
}

}  // namespace octile
