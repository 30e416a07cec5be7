#include "pipeline/quantize/refinement.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "core/files.h"
#include "core/log.h"
#include "core/text.h"
#include "pipeline/quantize/checkpoint.h"
#include "quant/methods/batch_norm.h"
#include "quant/methods/gptq.h"
#include "quant/model/preparation.h"
#include "quant/plan/qdq_writer.h"
#include "train/reconstruction.h"

namespace octile {
namespace {

/// Each is cached twice at a time, and more than the papers use hardly help.
constexpr std::int64_t kMostSamples = 1024;
constexpr std::int64_t kSamplesForStatistics = 128;
constexpr std::int64_t kStepsOnCpu = 1000;
constexpr std::int64_t kStepsOnGpu = 10000;

constexpr std::array kMethodNames{"", "", "GPTQ", "AdaRound", "BRECQ", "QDrop"};

bool is_learned(Rounding rounding) { return rounding >= Rounding::AdaRound; }
Pruning pruning_of(const RefinementOptions& options) { return {options.sparsity, options.two_of_four}; }

bool may_learn(const QuantizeJob& job) {
  const RefinementOptions& options = job.options.refinement;
  return is_learned(options.rounding) || (options.rounding == Rounding::Auto && job.options.effort == Effort::Max &&
                                          job.candidate.choices.has_low_bits() && !pruning_of(options).is_wanted());
}

/// Not the checkpoint of training, which may follow and must find its own again after a kill.
std::filesystem::path rounding_checkpoint(const QuantizeJob& job) {
  return beside(job.output, ".rounding-checkpoint.npz");
}

class Refiner {
 public:
  explicit Refiner(QuantizeJob& job) : job_(job), options_(job.options.refinement) {
    if (may_learn(job)) checkpoint_ = open_checkpoint(job, rounding_checkpoint(job), 0);
    first_ = job.plan;
  }

  /// Returns whether the Plan has changed.
  bool run() {
    const bool is_auto = options_.rounding == Rounding::Auto;
    const bool is_max = job_.options.effort == Effort::Max;
    const bool is_fast = job_.options.effort == Effort::Fast;
    const bool has_low_bits = job_.candidate.choices.has_low_bits();
    if (options_.rounding == Rounding::Gptq || pruning_of(options_).is_wanted()) {
      apply(pruning_of(options_).is_wanted() ? "Pruning with GPTQ" : "GPTQ", true, [&] { return by_gptq(); });
    } else if (is_learned(options_.rounding)) {
      learn(options_.rounding, true);
    } else if (is_auto && (is_max || (has_low_bits && !is_fast))) {
      apply("GPTQ", false, [&] { return by_gptq(); });
      if (is_max && has_low_bits) learn_if_possible();
    }

    const Graph& graph = job_.candidate.model.graph;
    if (std::ranges::none_of(graph.nodes, [&](const Node& node) { return is_plain_batch_norm(graph, node); })) {
      if (options_.reestimate_batch_norm)
        job_.result.notes.emplace_back(
            "No BatchNormalization node is left to re-estimate; --no-fold-batch-norm keeps them.");
    } else if (options_.reestimate_batch_norm || (!job_.options.fold_batch_norm && !is_fast)) {
      apply("Re-estimating BatchNorm", options_.reestimate_batch_norm, [&] {
        Plan plan = job_.plan;
        reestimate_batch_norms(start(kSamplesForStatistics), plan);
        return plan;
      });
    }
    return has_changed_;
  }

 private:
  [[nodiscard]] Walk start(std::int64_t most_samples = kMostSamples) const {
    const std::vector<std::int64_t>& all = job_.samples->calibration;
    const auto chosen = std::span(all).first(std::min(most_samples, std::ssize(all)));
    return {job_.candidate.model, subset_of(job_.samples->dataset, chosen), job_.testbed, options_.cache_mb << 20};
  }

  [[nodiscard]] double loss_of(const Plan& plan) const {
    return measure(job_.testbed, job_.references, apply_plan(job_.measurable, plan, job_.target.weights)).loss();
  }

  /// A method that was not asked for by name must lower the error, and may fail.
  void apply(const std::string& title, bool is_asked_for, const std::function<Plan()>& method) {
    Plan plan;
    try {
      plan = method();
    } catch (const Error& error) {
      if (is_asked_for || error.kind() != Error::Kind::BadInput) throw;
      job_.result.notes.push_back(formatted("{} was left out. {}", title, error.what()));
      return;
    }
    if (!loss_) loss_ = loss_of(job_.plan);
    const double loss = loss_of(plan);
    const bool is_better = loss < *loss_;
    note("{}: {}", title, is_better || is_asked_for ? "kept" : "no better, not kept");
    if (!is_better && !is_asked_for) return;
    job_.result.notes.push_back(formatted("{} {} the error by {:.1f} dB.", title, is_better ? "cut" : "raised",
                                          loss == *loss_ ? 0 : std::abs(10 * std::log10(*loss_ / loss))));
    job_.plan = std::move(plan);
    loss_ = loss;
    has_changed_ = true;
  }

  Plan by_gptq() {
    Plan plan = first_;
    const Pruning pruning = pruning_of(options_);
    const GptqCounts counts = round_by_gptq(start(), pruning, plan);
    if (pruning.is_wanted()) {
      (counts.pruned_layers > 0 ? job_.result.notes : job_.result.warnings)
          .push_back(formatted("Pruning applied to {} of {}: not to first, last or depthwise ones.",
                               counts.pruned_layers, counted(counts.layers, "layer")));
    }
    return plan;
  }

  void learn_if_possible() {
    if (const auto obstacle = train::why_no_trainer()) {
      job_.result.notes.push_back("Learned rounding was left out. " + *obstacle);
    } else {
      learn(options_.activation_bits < 8 ? Rounding::QDrop : Rounding::Brecq, false);
    }
  }

  void learn(Rounding method, bool is_asked_for) {
    const std::string title = kMethodNames.at(static_cast<std::size_t>(method));
    apply(title, is_asked_for, [&] {
      train::Trainer trainer(job_.options.engine);
      train::Checkpoint& checkpoint = checkpoint_.value();
      if (checkpoint.count("steps_per_block") == 0) {
        const std::int64_t usual = trainer.device().is_gpu ? kStepsOnGpu : kStepsOnCpu;
        checkpoint.set_count("steps_per_block", options_.steps > 0 ? options_.steps : usual);
      }
      const train::ReconstructionOptions options{method, checkpoint.count("steps_per_block"),
                                                 job_.options.data.seed.value_or(0),
                                                 !job_.target.activations.power_of_two, options_.cache_mb << 20};
      Plan plan = first_;
      const train::Reconstruction done = train::reconstruct(trainer, start(), options, checkpoint, plan);
      if (done.blocks == 0 && !done.skipped.empty())
        fail_input("{} could learn no block. {}", title, done.skipped.front());
      checkpoint.save();  // What follows may still fail, if only for a full disk.
      append(job_.result.warnings, done.skipped);
      job_.result.notes.push_back(formatted("{} took {} for each of {}, on {}.", title, counted(options.steps, "step"),
                                            counted(done.blocks, "block"), trainer.device().name));
      return plan;
    });
  }

  QuantizeJob& job_;
  const RefinementOptions& options_;
  std::optional<train::Checkpoint> checkpoint_;
  Plan first_;                  ///< As the search left it: each way of rounding starts there.
  std::optional<double> loss_;  ///< Of the job's Plan.
  bool has_changed_ = false;
};

}  // namespace

void read_refinement_options(QuantizeJob& job) {
  const RefinementOptions& options = job.options.refinement;
  if (std::min(options.weight_bits, options.activation_bits) < 2 ||
      std::max(options.weight_bits, options.activation_bits) > 8) {
    fail_input("Cannot use {} bits for weights and {} for activations. Give 2 to 8 for each.", options.weight_bits,
               options.activation_bits);
  }
  if (!(options.sparsity >= 0 && options.sparsity < 1) || options.steps < 0 || options.cache_mb < 0 ||
      options.cache_mb > (1 << 30)) {
    fail_input(
        "Cannot use this sparsity, number of steps or size of cache. None may be negative, and the sparsity must be "
        "under 1.");
  }
  Choices& choices = job.candidate.choices;
  choices.weight_bits = options.weight_bits;
  choices.activation_bits = options.activation_bits;
  const bool prunes = pruning_of(options).is_wanted();
  if (prunes && options.rounding != Rounding::Auto && options.rounding != Rounding::Gptq) {
    fail_input(
        "Cannot combine pruning with that --rounding: GPTQ does both at once. To train a pruned model, use 'octile "
        "train --qat'.");
  }
  const bool refines =
      choices.has_low_bits() || prunes || options.rounding != Rounding::Auto || options.reestimate_batch_norm;
  if (refines && !job.options.plan.empty()) {
    fail_input(
        "Cannot combine the Plan '{}' with other bits, rounding or pruning: it is applied as it is. Drop --plan.",
        job.options.plan.string());
  }
  if (refines && !job.options.from_cache.empty()) {
    fail_input(
        "Cannot combine --from-cache with other bits, rounding or pruning, which need samples. Use --data instead.");
  }
  if (is_learned(options.rounding)) train::require_trainer();
  if (options.steps > 0 && !may_learn(job)) {
    job.result.warnings.emplace_back("--steps had no effect: it is for learned rounding, which --rounding chooses.");
  }
  if (may_learn(job)) job.checkpoints.push_back(rounding_checkpoint(job));
}

void refine_weights(QuantizeJob& job) {
  // A model that was given as a Plan or a cache must stay as it is.
  if (!job.options.plan.empty() || !job.options.from_cache.empty()) return;
  if (Refiner(job).run()) check_plan(job);
}

}  // namespace octile
