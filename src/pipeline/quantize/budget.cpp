// An accuracy budget as a goal for the choice of precisions.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "analysis/metric.h"
#include "core/error.h"
#include "core/interruption.h"
#include "core/log.h"
#include "core/progress.h"
#include "core/text.h"
#include "graph/onnx_io.h"
#include "pipeline/class_scores.h"
#include "pipeline/measuring.h"
#include "pipeline/quantize/precisions.h"
#include "pipeline/runner.h"
#include "quant/model/measurable.h"

namespace octile {
namespace {

namespace fs = std::filesystem;
using Kind = Metric::Kind;

/// A choice that only just meets the budget on one set of samples would miss it on every second other.
constexpr double kBudgetAim = 0.85;
constexpr std::size_t kMostSearchSamples = 512;
/// An SQNR or a cosine sums over so many values that few samples settle it.
constexpr std::size_t kMostDistanceSamples = 96;
/// The float model's outputs are kept, so large ones limit the number of samples.
constexpr std::size_t kMostReferenceBytes = std::size_t{1} << 30;

const Dataset& confirming_data(const Workbench& bench) {
  return bench.evaluation ? *bench.evaluation : bench.samples.value().dataset;
}

Metric metric_of(const Budget& budget, const Workbench& bench) {
  if (budget.score) return {Kind::Custom};
  if (!budget.metric.empty()) return parse_metric(budget.metric);
  return {confirming_data(bench).read(0).labels.empty() ? Kind::Agreement : Kind::Top1};
}

EngineOptions reference_engine(EngineOptions engine) {
  engine.float_precision = FloatPrecision::Auto;
  engine.allow_fallback = true;
  return engine;
}

/// Half of the job's samples confirm the budget, unless there is evaluation data.
std::vector<std::int64_t> positions_for(BudgetPhase phase, const Metric& metric, const Workbench& bench) {
  const SampleSets& samples = bench.samples.value();
  const auto confirming = samples.fitting.end() - (bench.evaluation ? 0 : (samples.dataset.size + 1) / 2);
  std::vector<std::int64_t> positions;
  if (phase == BudgetPhase::Search) {
    if (samples.keeps_any_out()) positions = samples.judging;
    positions.insert(positions.end(), samples.fitting.begin(), confirming);
    positions.resize(std::min(positions.size(), metric.is_distance() ? kMostDistanceSamples : kMostSearchSamples));
  } else if (bench.evaluation) {
    positions.resize(bench.evaluation->size);
    std::iota(positions.begin(), positions.end(), 0);
    std::ranges::shuffle(positions, std::mt19937_64());  // Files are often sorted by class, and the end may be cut.
  } else {
    positions.assign(confirming, samples.fitting.end());
  }
  return positions;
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

/// Measures the loss of candidates on the samples of one phase.
class Examiner {
 public:
  Examiner(const Request& request, const Workbench& bench, EngineOptions engine, BudgetPhase phase)
      : request_(request),
        bench_(bench),
        engine_(std::move(engine)),
        phase_(phase),
        metric_(metric_of(request.options.budget.value(), bench)),
        dataset_(phase == BudgetPhase::Search ? bench.samples.value().dataset : confirming_data(bench)) {
    if (metric_.kind == Kind::Custom) {
      float_score_ = score(bench.model);
      return;
    }
    positions_ = positions_for(phase, metric_, bench);
    std::size_t bytes = 0;
    for (const auto& [name, value] : bench.judging.results.front()) bytes += value.byte_size();
    for (const auto& [name, value] : bench.judging.batches.front().feed) bytes += pins() ? value.byte_size() : 0;
    positions_.resize(std::min(positions_.size(), kMostReferenceBytes / (bytes + 1) + 1));
    if (pins()) {
      pinned_references_ = run_references(bench.testbed, open_exact(bench.testbed, bench.measurable),
                                          read_batches(dataset_, positions_, bench.model, bench.testbed.threads));
      return;
    }
    Session session(bench.measurable, reference_engine(engine_));
    run(session, "Running the float model", [&](const Sample&, TensorMap outputs) {
      // Copies, because the runtime's tensors would keep its whole arena alive.
      for (auto& [name, value] : outputs) value = value.clone();
      references_.push_back(std::move(outputs));
    });
  }

  [[nodiscard]] std::int64_t samples() const { return std::ssize(positions_); }

  [[nodiscard]] double loss(const Candidate& candidate) const {
    if (metric_.kind == Kind::Custom) return float_score_ - score(quantized_model(bench_, candidate, bench_.model));
    Model model = quantized_model(bench_, candidate, bench_.measurable);
    LossMeter meter(metric_, bench_.measurable, bench_.testbed);
    if (pins()) {
      const auto session =
          std::make_shared<Session>(with_pinned_inputs(std::move(model), bench_.testbed.pinned), engine_);
      meter.add(merged(measure_each(bench_.testbed, pinned_references_, share_session(session))));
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
  [[nodiscard]] bool pins() const { return metric_.is_distance() && !bench_.testbed.pinned.empty(); }

  void run(Session& session, const char* title, const std::function<void(const Sample&, TensorMap)>& consume) const {
    const Dataset samples = subset_of(dataset_, positions_);
    const std::vector<TensorSpec>& inputs = bench_.measurable.graph.inputs;
    const std::int64_t batch_size = choose_batch(session, samples, {}, request_.options.batch);
    BatchRunner runner(session, inputs, {});
    Progress progress(title, samples.size);
    for_each_batch(samples, inputs, batch_size, engine_.threads, [&](const Batch& batch) {
      for (std::size_t i = 0; TensorMap& outputs : runner.run(batch)) consume(batch.samples[i++], std::move(outputs));
      progress.advance(std::ssize(batch.samples));
    });
  }

  [[nodiscard]] double score(const Model& model) const {
    const double value = request_.options.budget.value().score(CandidateFile(model, request_.output).path(), phase_);
    if (!std::isfinite(value)) fail_input("The metric gave {} for '{}'. Give a finite score.", value, model.source);
    return value;
  }

  const Request& request_;
  const Workbench& bench_;
  EngineOptions engine_;
  BudgetPhase phase_;
  Metric metric_;
  const Dataset& dataset_;
  std::vector<std::int64_t> positions_;
  std::vector<TensorMap> references_;
  References pinned_references_;  ///< In their place, by whole batches: a selection's results have no batch axis.
  double float_score_ = 0;
};

/// One layer is always left in INT8, or the model would not be quantized at all.
Ladder all_but_one_layer(Ladder ladder) {
  const auto last = std::ranges::find_if(ladder.rbegin(), ladder.rend(),
                                         [](const Sensitivity& node) { return node.multiply_adds > 0; });
  if (last != ladder.rend()) ladder.erase(std::prev(last.base()));
  return ladder;
}

std::string budget_summary(const BudgetResult& result, const Metric& metric, const BudgetChoice& choice,
                           bool evaluated) {
  const std::string samples = result.samples == 0 ? "in the confirming phase"
                              : evaluated
                                  ? "on " + counted(result.samples, "evaluation sample")
                                  : formatted("on {} that the search did not use", counted(result.samples, "sample"));
  return formatted("{}: {} {}, against a budget of {:g}, with {} kept in float for it. It took {}{}.",
                   result.met ? "Met" : "Missed", figure_text(metric, result.drop), samples, result.max_drop,
                   counted(std::ssize(choice.spared), "node"), counted(choice.evaluations, "evaluation"),
                   choice.confirmations > 1 ? formatted(", {} of them to confirm", choice.confirmations) : "");
}

}  // namespace

void require_usable_budget(const Request& request, const Workbench& bench) {
  const Budget& budget = request.options.budget.value();
  if (!std::isfinite(budget.max_drop) || budget.max_drop < 0)
    fail_input("Cannot use a budget of {}. Give --max-drop a number that is not negative.", budget.max_drop);
  if (budget.score && !budget.metric.empty()) fail_input("Give either --metric or --metric-cmd, not both.");
  if (!bench.evaluation && !bench.samples.value().keeps_any_out()) {
    fail_input("Cannot confirm a budget with only {}. Give a few hundred, or --eval-data.",
               counted(bench.samples.value().dataset.size, "sample"));
  }
  const Metric metric = metric_of(budget, bench);
  if (metric.kind == Kind::Custom) return;
  const Sample sample = confirming_data(bench).read(0);
  if (metric.kind == Kind::Top1 && sample.labels.empty()) {
    const std::string& why = confirming_data(bench).why_unlabelled;
    fail_input("Cannot set a budget on top-1: '{}' has no labels. {}Give some, or --metric agreement.",
               confirming_data(bench).source, why.empty() ? "" : why + ' ');
  }
  Session session(bench.measurable, reference_engine(request.options.engine));
  const std::vector<TensorSpec>& inputs = bench.measurable.graph.inputs;
  const TensorMap outputs = BatchRunner(session, inputs, {}).run(stack_samples({sample}, inputs)).front();
  LossMeter(metric, bench.measurable, bench.testbed).add(sample, outputs, outputs);
  const auto may_be_scores = [&](const auto& output) {
    return scores_classes(bench.measurable, output.first, class_count(output.second.shape())) != ScoresClasses::No;
  };
  if (budget.metric.empty() && metric.kind == Kind::Agreement && std::ranges::none_of(outputs, may_be_scores)) {
    fail_input(
        "Cannot set a budget on agreement for '{}': none of its outputs, {}, seems to score classes. Give --metric "
        "sqnr or cosine; or --metric agreement if one does.",
        request.source.string(), specs_text(bench.measurable.graph.outputs));
  }
}

Candidate meet_budget(const Request& request, const Workbench& bench, const EngineOptions& engine,
                      const Candidate& candidate) {
  const Budget& budget = request.options.budget.value();
  const Metric metric = metric_of(budget, bench);
  std::map<BudgetPhase, Examiner> examiners;
  const auto loss = [&](Candidate& tried, BudgetPhase phase) {
    const double value = examiners.try_emplace(phase, request, bench, engine, phase).first->second.loss(tried);
    note("With {} in float: {}",
         counted(std::ssize(tried.choices.float_nodes) - std::ssize(candidate.choices.float_nodes), "more node"),
         figure_text(metric, figure_of(metric, value)));
    return value;
  };
  const double allowed = loss_of(metric, budget.max_drop);
  const Goal goal{
      .loss = loss,
      .allowed = allowed,
      .aim = kBudgetAim * allowed,
      .affordable =
          [&](Ladder ladder) { return bench.target.integer_only ? Ladder{} : all_but_one_layer(std::move(ladder)); },
      .reason = "the accuracy budget needs it",
      .confirms_first = bench.evaluation.has_value()};
  auto [chosen, choice] = choose_precisions(goal, bench, candidate);
  BudgetResult& result = chosen.budget.emplace(choice.loss <= allowed, metric_name(metric), budget.max_drop,
                                               figure_of(metric, choice.loss),
                                               examiners.at(BudgetPhase::Confirm).samples(), choice.evaluations);
  result.summary = budget_summary(result, metric, choice, bench.evaluation.has_value());
  return std::move(chosen);
}

}  // namespace octile
