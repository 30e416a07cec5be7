// The stage of the quantize job that keeps as few layers in float as an accuracy budget needs.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "analysis/budget_search.h"
#include "analysis/metric.h"
#include "core/error.h"
#include "core/interruption.h"
#include "core/log.h"
#include "core/progress.h"
#include "core/text.h"
#include "graph/onnx_io.h"
#include "pipeline/class_scores.h"
#include "pipeline/measuring.h"
#include "pipeline/quantize/goals.h"
#include "pipeline/runner.h"
#include "quant/model/layers.h"

namespace octile {
namespace {

namespace fs = std::filesystem;
using Kind = Metric::Kind;

constexpr std::size_t kMostSearchSamples = 512;
/// An SQNR or a cosine sums over so many values that few samples settle it.
constexpr std::size_t kMostDistanceSamples = 96;
/// The float model's outputs are kept, so large ones limit the number of samples.
constexpr std::size_t kMostReferenceBytes = std::size_t{1} << 30;

const Dataset& confirming_data(const QuantizeJob& job) {
  return job.evaluation ? *job.evaluation : job.samples->dataset;
}

Metric metric_of(const QuantizeJob& job) {
  const Budget& budget = *job.options.budget;
  if (budget.score) return {Kind::Custom};
  if (!budget.metric.empty()) return parse_metric(budget.metric);
  return {confirming_data(job).read(0).labels.empty() ? Kind::Agreement : Kind::Top1};
}

EngineOptions reference_engine(EngineOptions engine) {
  engine.float_precision = FloatPrecision::Auto;
  engine.allow_fallback = true;
  return engine;
}

/// The job's samples without those that will confirm the budget: the later half, unless there is evaluation data.
CalibrationSet search_samples(const QuantizeJob& job) {
  CalibrationSet samples = *job.samples;
  if (!job.evaluation) samples.calibration.resize(samples.dataset.size / 2 - samples.kept_out.size());
  return samples;
}

/// A file beside the output for `Budget::score` to read. It is gone afterwards, and its name needs no quotes.
class CandidateFile {
 public:
  CandidateFile(const Model& model, fs::path output)
      : file_(output.replace_filename(formatted("octile-candidate-{:08x}.onnx", std::random_device()()))),
        data_(with_external_data(path()).back()) {
    save_model(model, path());
  }

  [[nodiscard]] fs::path path() const { return file_.path(); }

 private:
  TemporaryName file_;
  TemporaryName data_;
};

/// Measures the loss of the job's Plan on the samples of one phase.
class Examiner {
 public:
  Examiner(const QuantizeJob& job, EngineOptions engine, BudgetPhase phase)
      : job_(job),
        engine_(std::move(engine)),
        phase_(phase),
        metric_(metric_of(job)),
        dataset_(phase == BudgetPhase::Search ? job.samples->dataset : confirming_data(job)) {
    if (metric_.kind == Kind::Custom) {
      float_score_ = score(job.model);
      return;
    }
    choose_samples();
    Session session(job.measurable, reference_engine(engine_));
    std::size_t bytes = 0;
    for (const auto& [name, value] : session.run(job.references.batches.front().feed)) bytes += value.byte_size();
    if (pins()) {
      for (const auto& [name, value] : job.references.batches.front().feed) bytes += value.byte_size();
    }
    positions_.resize(std::min(positions_.size(), kMostReferenceBytes / (bytes + 1) + 1));
    if (pins()) {
      pinned_references_ = run_references(job.testbed, job.measurable,
                                          read_batches(dataset_, positions_, job.model, job.testbed.threads));
      return;
    }
    run(session, "Running the float model", [&](const Sample&, TensorMap outputs) {
      // Copies, because the runtime's tensors would keep its whole arena alive.
      for (auto& [name, value] : outputs) value = value.clone();
      references_.push_back(std::move(outputs));
    });
  }

  [[nodiscard]] std::int64_t samples() const { return std::ssize(positions_); }

  [[nodiscard]] double loss() const {
    if (metric_.kind == Kind::Custom) return float_score_ - score(quantized_model(job_, job_.model));
    Model model = quantized_model(job_, job_.measurable);
    LossMeter meter(metric_, job_.measurable, job_.testbed);
    if (pins()) {
      Session session(with_pinned_inputs(std::move(model), job_.testbed.pinned), engine_);
      meter.add(measure_in_engine(job_.testbed, pinned_references_, session));
      return meter.loss();
    }
    Session session(std::move(model), engine_);
    std::size_t next = 0;
    run(session, phase_ == BudgetPhase::Search ? "Searching" : "Confirming",
        [&](const Sample& sample, const TensorMap& outputs) { meter.add(sample, references_[next++], outputs); });
    return meter.loss();
  }

 private:
  /// The metrics of a task let the model select for itself.
  [[nodiscard]] bool pins() const { return metric_.is_distance() && !job_.testbed.pinned.empty(); }

  void choose_samples() {
    const CalibrationSet searched = search_samples(job_);
    const std::vector<std::int64_t>& all = job_.samples->calibration;
    if (phase_ == BudgetPhase::Search) {
      positions_ = searched.kept_out;
      positions_.insert(positions_.end(), searched.calibration.begin(), searched.calibration.end());
      positions_.resize(std::min(positions_.size(), metric_.is_distance() ? kMostDistanceSamples : kMostSearchSamples));
    } else if (job_.evaluation) {
      positions_.resize(dataset_.size);
      std::iota(positions_.begin(), positions_.end(), 0);
      std::ranges::shuffle(positions_, std::mt19937_64());  // Files are often sorted by class, and the end may be cut.
    } else {
      positions_.assign(all.begin() + std::ssize(searched.calibration), all.end());
    }
  }

  void run(Session& session, const char* title, const std::function<void(const Sample&, TensorMap)>& consume) const {
    const Dataset samples = subset_of(dataset_, positions_);
    const std::vector<TensorSpec>& inputs = job_.measurable.graph.inputs;
    const std::int64_t batch_size = choose_batch(session, samples, {}, job_.options.batch);
    BatchRunner runner(session, inputs, {});
    Progress progress(title, samples.size);
    for_each_batch(samples, inputs, batch_size, engine_.threads, [&](const Batch& batch) {
      for (std::size_t i = 0; TensorMap& outputs : runner.run(batch)) consume(batch.samples[i++], std::move(outputs));
      progress.advance(std::ssize(batch.samples));
    });
  }

  [[nodiscard]] double score(const Model& model) const {
    const double value = job_.options.budget->score(CandidateFile(model, job_.output).path(), phase_);
    if (!std::isfinite(value)) fail_input("The metric gave {} for '{}'. Give a finite score.", value, model.source);
    return value;
  }

  const QuantizeJob& job_;
  EngineOptions engine_;
  BudgetPhase phase_;
  Metric metric_;
  const Dataset& dataset_;
  std::vector<std::int64_t> positions_;
  std::vector<TensorMap> references_;
  References pinned_references_;  ///< In their place, by whole batches: a selection's results have no batch axis.
  double float_score_ = 0;
};

/// The nodes that may stay in float. One layer is always left in INT8, or the model would not be quantized at all.
std::vector<Sensitivity> rank_nodes(const QuantizeJob& job) {
  if (job.target.integer_only) return {};
  const CalibrationSet samples = search_samples(job);
  std::vector<Sensitivity> ranking =
      rank_for_float({job.target, job.testbed, job.references, samples, job.gather}, job.candidate);
  const auto last = std::ranges::find_if(ranking.rbegin(), ranking.rend(),
                                         [](const Sensitivity& node) { return node.multiply_adds > 0; });
  if (last != ranking.rend()) ranking.erase(std::prev(last.base()));
  return ranking;
}

class BudgetStage {
 public:
  BudgetStage(QuantizeJob& job, const EngineOptions& engine)
      : job_(job),
        engine_(engine),
        metric_(metric_of(job)),
        start_(job.candidate.choices.float_nodes),
        first_plan_(job.plan) {}

  BudgetResult run() && {
    const double max_drop = job_.options.budget->max_drop;
    const double allowed = loss_of(metric_, max_drop);
    const BudgetChoice choice =
        search_budget({.allowed = allowed,
                       .rank = [&] { return rank(); },
                       .loss = [&](const Spared& nodes, BudgetPhase phase) { return loss(nodes, phase); },
                       .confirm_first = job_.evaluation.has_value()});
    adopt(choice.spared);
    BudgetResult result{.met = choice.loss <= allowed,
                        .metric = metric_name(metric_),
                        .max_drop = max_drop,
                        .drop = figure_of(metric_, choice.loss),
                        .samples = examiners_.at(BudgetPhase::Confirm).samples(),
                        .evaluations = choice.evaluations};
    result.summary = summary(result, choice);
    return result;
  }

 private:
  std::vector<double> rank() {
    ranking_ = rank_nodes(job_);
    std::vector<double> harms(ranking_.size());
    std::ranges::transform(ranking_, harms.begin(), &Sensitivity::harm);
    return harms;
  }

  void adopt(const Spared& nodes) {
    if (nodes == adopted_) return;
    adopted_ = nodes;
    job_.candidate.choices.float_nodes = start_;
    for (const int node : nodes)
      job_.candidate.choices.float_nodes[ranking_[node].node] = "the accuracy budget needs it";
    adopt_float_nodes(job_, first_plan_);
  }

  double loss(const Spared& nodes, BudgetPhase phase) {
    adopt(nodes);
    const double value = examiners_.try_emplace(phase, job_, engine_, phase).first->second.loss();
    note("With {} in float: {}", counted(std::ssize(nodes), "more node"),
         figure_text(metric_, figure_of(metric_, value)));
    return value;
  }

  [[nodiscard]] std::string summary(const BudgetResult& result, const BudgetChoice& choice) const {
    const std::string samples = result.samples == 0 ? "in the confirming phase"
                                : job_.evaluation
                                    ? "on " + counted(result.samples, "evaluation sample")
                                    : formatted("on {} that the search did not use", counted(result.samples, "sample"));
    return formatted("{}: {} {}, against a budget of {:g}, with {} kept in float for it. It took {}{}.",
                     result.met ? "Met" : "Missed", figure_text(metric_, result.drop), samples, result.max_drop,
                     counted(std::ssize(choice.spared), "node"), counted(choice.evaluations, "evaluation"),
                     choice.confirmations > 1 ? formatted(", {} of them to confirm", choice.confirmations) : "");
  }

  QuantizeJob& job_;
  const EngineOptions& engine_;
  Metric metric_;
  std::map<std::string, std::string> start_;
  Plan first_plan_;
  std::vector<Sensitivity> ranking_;
  Spared adopted_;
  std::map<BudgetPhase, Examiner> examiners_;
};

}  // namespace

void adopt_float_nodes(QuantizeJob& job, const Plan& refined) {
  if (refined.learned.empty()) return adopt_candidate(job);
  place_again(job, refined);
  check_plan(job);
}

void check_budget(const QuantizeJob& job) {
  const Budget& budget = *job.options.budget;
  if (!std::isfinite(budget.max_drop) || budget.max_drop < 0)
    fail_input("Cannot use a budget of {}. Give --max-drop a number that is not negative.", budget.max_drop);
  if (budget.score && !budget.metric.empty()) fail_input("Give either --metric or --metric-cmd, not both.");
  if (!job.evaluation && job.samples->kept_out.empty()) {
    fail_input("Cannot confirm a budget with only {}. Give a few hundred, or --eval-data.",
               counted(job.samples->dataset.size, "sample"));
  }
  const Metric metric = metric_of(job);
  if (metric.kind == Kind::Custom) return;
  const Sample sample = confirming_data(job).read(0);
  if (metric.kind == Kind::Top1 && sample.labels.empty()) {
    const std::string& why = confirming_data(job).why_unlabelled;
    fail_input("Cannot set a budget on top-1: '{}' has no labels. {}Give some, or --metric agreement.",
               confirming_data(job).source, why.empty() ? "" : why + ' ');
  }
  Session session(job.measurable, reference_engine(job.options.engine));
  const std::vector<TensorSpec>& inputs = job.measurable.graph.inputs;
  const TensorMap outputs = BatchRunner(session, inputs, {}).run(stack_samples({sample}, inputs)).front();
  LossMeter(metric, job.measurable, job.testbed).add(sample, outputs, outputs);
  const auto may_be_scores = [&](const auto& output) {
    return scores_classes(job.measurable, output.first, class_count(output.second.shape())) != ScoresClasses::No;
  };
  if (budget.metric.empty() && metric.kind == Kind::Agreement && std::ranges::none_of(outputs, may_be_scores)) {
    fail_input(
        "Cannot set a budget on agreement for '{}': none of its outputs, {}, seems to score classes. Give --metric "
        "sqnr or cosine; or --metric agreement if one does.",
        job.source.string(), specs_text(job.measurable.graph.outputs));
  }
}

void meet_budget(QuantizeJob& job, const EngineOptions& engine) { job.result.budget = BudgetStage(job, engine).run(); }

}  // namespace octile
