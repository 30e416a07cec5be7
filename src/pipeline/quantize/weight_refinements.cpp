// The methods that come once each layer's precision is known: GPTQ, pruning, learned rounding, and the statistics of
// BatchNormalization nodes.

#include <algorithm>
#include <array>
#include <functional>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "pipeline/quantize/refinements.h"
#include "pipeline/quantize/stages.h"
#include "quant/methods/batch_norm.h"
#include "quant/methods/equalization.h"
#include "quant/methods/gptq.h"
#include "train/reconstruction.h"

namespace octile {
namespace {

/// Each is cached twice at a time, and more than the papers use hardly help.
constexpr std::int64_t kSamplesForRounding = 1024;
constexpr std::int64_t kSamplesForOwnErrors = 64;
constexpr std::int64_t kSamplesForStatistics = 128;
constexpr std::int64_t kStepsOnCpu = 1000;
constexpr std::int64_t kStepsOnGpu = 10000;

constexpr std::array kRoundingNames{"", "", "GPTQ", "AdaRound", "BRECQ", "QDrop"};

/// Changes a Plan, starting from before the first node of its float model.
using PlanChange = std::function<void(Walk start, Plan& plan, Remarks& remarks)>;

/// Holds `plan`, after `change`, against `best`. A method that was not asked for by name may fail.
Candidate try_change(const std::string& title, Burden burden, const Request& request, const Workbench& bench,
                     Candidate best, Plan plan, std::int64_t most_samples, const PlanChange& change) {
  const SampleSets& samples = bench.samples.value();
  const auto chosen = std::span(samples.fitting).first(std::min(most_samples, std::ssize(samples.fitting)));
  try {
    change({best.basis->model, subset_of(samples.dataset, chosen), bench.testbed,
            request.options.refinement.cache_mb << 20},
           plan, best.remarks);
  } catch (const Error& error) {
    if (burden == Burden::AskedFor || error.kind() != Error::Kind::BadInput) throw;
    best.remarks.notes.push_back(formatted("{} was left out. {}", title, error.what()));
    return best;
  }
  Candidate proposed = best;
  proposed.plan = std::move(plan);
  proposed.judged.clear();
  return keep_if_better(title, burden, bench, std::move(best), std::move(proposed));
}

Burden burden_of(bool is_asked_for) { return is_asked_for ? Burden::AskedFor : Burden::Gain; }

/// An NPU rounds every tensor, and so has less accuracy to spare.
bool is_coarse(const Workbench& bench) { return bench.choices.has_low_bits() || bench.target.is_simulated; }

PlanChange by_gptq(const Workbench& bench, const Candidate& best, const Pruning& pruning) {
  const GptqOptions options{pruning, is_coarse(bench) || pruning.is_wanted(),
                            !is_coarse(bench) && !bench.target.takes_ranges};
  return [options, &bench, best](Walk start, Plan& plan, Remarks& remarks) {
    const GptqCounts counts = round_by_gptq(std::move(start), options, plan);
    if (!options.inherits && !best.choices.bias_corrections.empty()) {
      for (LayerPlan& layer : plan.layers) layer.bias_correction.clear();
      auto corrections = measure_biases(bench, best, plan);
      for (LayerPlan& layer : plan.layers) layer.bias_correction = std::move(corrections[layer.name]);
    }
    if (!options.pruning.is_wanted()) return;
    (counts.pruned_layers > 0 ? remarks.notes : remarks.warnings)
        .push_back(formatted("Pruning applied to {} of {}: not to first, last or depthwise ones.", counts.pruned_layers,
                             counted(counts.layers, "layer")));
  };
}

PlanChange by_learning(const Request& request, Rounding method, const std::string& title,
                       train::Checkpoint& checkpoint) {
  return [&request, method, title, &checkpoint](Walk start, Plan& plan, Remarks& remarks) {
    const RefinementOptions& wanted = request.options.refinement;
    train::Trainer trainer(request.options.engine);
    if (checkpoint.count("steps_per_block") == 0) {
      const std::int64_t usual = trainer.device().is_gpu ? kStepsOnGpu : kStepsOnCpu;
      checkpoint.set_count("steps_per_block", wanted.steps > 0 ? wanted.steps : usual);
    }
    const train::ReconstructionOptions options{method, checkpoint.count("steps_per_block"),
                                               request.options.data.seed.value_or(0),
                                               !request.target.activations.power_of_two, wanted.cache_mb << 20};
    const train::Reconstruction done = train::reconstruct(trainer, std::move(start), options, checkpoint, plan);
    if (done.blocks == 0 && !done.skipped.empty())
      fail_input("{} could learn no block. {}", title, done.skipped.front());
    checkpoint.save();  // What follows may still fail, if only for a full disk.
    append(remarks.warnings, done.skipped);
    remarks.notes.push_back(formatted("{} took {} for each of {}, on {}.", title, counted(options.steps, "step"),
                                      counted(done.blocks, "block"), trainer.device().name));
  };
}

/// Removes each Mul of smoothing that only float and wide layers read. The weights of the latter are then other ones.
Candidate drop_idle_smoothing(const Request& /*request*/, const Workbench& bench, Candidate best) {
  const Graph& graph = best.basis->model.graph;
  const GraphIndex index(graph);
  const GraphIndex before(bench.measurable.graph);
  const auto is_float = [&](int reader) { return best.choices.float_nodes.contains(graph.nodes[reader].name); };
  std::set<std::string> idle;
  std::set<std::string> readers;
  for (const Node& node : graph.nodes) {
    const bool is_new = node.is("Mul") && before.producer(node.outputs[0]) < 0;
    if (!is_new || !std::ranges::all_of(index.consumers(node.outputs[0]), is_float)) continue;
    idle.insert(node.inputs[0]);
    for (const int reader : index.consumers(node.outputs[0])) readers.insert(graph.nodes[reader].name);
  }
  if (idle.empty()) return best;
  std::erase_if(best.plan.equalizations, [&](const Equalization& entry) { return idle.contains(entry.tensor); });
  Basis basis{bench.measurable, best.basis->statistics, best.basis->grids};
  equalize(basis.model, best.plan.equalizations);
  best.basis = std::make_shared<const Basis>(std::move(basis));
  std::erase_if(best.plan.layers, [&](const LayerPlan& layer) { return readers.contains(layer.name); });
  for (const std::string& reader : readers) best.plan.learned.erase(reader);
  return with_choices(bench, best, best.choices);
}

/// The nodes that have gone to float may have been all that spoke against it.
Candidate reconsider_biases(const Request& request, const Workbench& bench, Candidate best) {
  const bool was_dropped = request.options.effort != Effort::Fast && !request.imitation &&
                           best.choices.bias_corrections.empty() && best.plan.learned.empty();
  if (!was_dropped || best.choices.float_nodes == bench.choices.float_nodes) return best;
  return correct_biases(request, bench, std::move(best));
}

bool has_nearest_weights(const Plan& plan, bool in_wide_layers) {
  return std::ranges::any_of(plan.layers, [&](const LayerPlan& layer) {
    return layer.weights && (!in_wide_layers || layer.is_wide_alone()) && !plan.learned.contains(layer.name);
  });
}

Candidate round_weights(const Request& request, const Workbench& bench, Candidate best) {
  const RefinementOptions& options = request.options.refinement;
  const Effort effort = request.options.effort;
  std::optional<train::Checkpoint> checkpoint;
  if (request.may_learn()) {
    Resumed resumed = open_checkpoint(request, bench, std::move(best), request.rounding_checkpoint(), 0);
    checkpoint = std::move(resumed.checkpoint);
    best = std::move(resumed.candidate);
  }
  const Plan start = best.plan;  // Each way of rounding starts there.
  const bool is_asked_for = options.rounding == Rounding::Gptq || request.prunes();
  // A tool that is given ranges may round anew.
  const bool is_tight = best.choices.has_low_bits() || (bench.target.is_simulated && !bench.target.takes_ranges);
  if (is_asked_for) {
    const PlanChange change = by_gptq(bench, best, {options.sparsity, options.two_of_four});
    best = try_change(request.prunes() ? "Pruning with GPTQ" : "GPTQ", Burden::AskedFor, request, bench,
                      std::move(best), start, kSamplesForRounding, change);
  } else if (options.rounding == Rounding::Auto && effort != Effort::Fast) {
    // What it gains on a few wide layers is too little for the samples to prove.
    const bool is_for_all = is_tight || effort == Effort::Max;
    if (is_tight || has_nearest_weights(best.plan, !is_for_all))
      best = try_gptq(request, bench, std::move(best), is_for_all ? Burden::Gain : Burden::NoHarm);
  }
  if (!checkpoint) return best;
  if (const auto obstacle = train::why_no_trainer()) {
    best.remarks.notes.push_back("Learned rounding was left out. " + *obstacle);
    return best;
  }
  const Rounding usual = options.activation_bits < 8 ? Rounding::QDrop : Rounding::Brecq;
  const Rounding method = request.asks_to_learn() ? options.rounding : usual;
  const std::string title = kRoundingNames.at(static_cast<std::size_t>(method));
  return try_change(title, burden_of(request.asks_to_learn()), request, bench, std::move(best), start,
                    kSamplesForRounding, by_learning(request, method, title, *checkpoint));
}

Candidate reestimate_batch_norm(const Request& request, const Workbench& bench, Candidate best) {
  const QuantizeOptions& options = request.options;
  const bool is_asked_for = options.refinement.reestimate_batch_norm;
  const Graph& graph = best.basis->model.graph;
  if (std::ranges::none_of(graph.nodes, [&](const Node& node) { return is_plain_batch_norm(graph, node); })) {
    if (is_asked_for)
      best.remarks.notes.emplace_back(
          "No BatchNormalization node is left to re-estimate; --no-fold-batch-norm keeps them.");
    return best;
  }
  if (!is_asked_for && (options.fold_batch_norm || options.effort == Effort::Fast)) return best;
  return try_change("Re-estimating BatchNorm", burden_of(is_asked_for), request, bench, best, best.plan,
                    kSamplesForStatistics,
                    [](Walk start, Plan& plan, Remarks&) { reestimate_batch_norms(std::move(start), plan); });
}

constexpr std::array<Refinement, 4> kWeightRefinements{drop_idle_smoothing, reconsider_biases, round_weights,
                                                       reestimate_batch_norm};

}  // namespace

Candidate try_gptq(const Request& request, const Workbench& bench, Candidate best, Burden burden) {
  Plan start = best.plan;
  const PlanChange change = by_gptq(bench, best, {});
  const bool is_thorough = is_coarse(bench) || request.options.effort == Effort::Max;
  return try_change("GPTQ", burden, request, bench, std::move(best), std::move(start),
                    is_thorough ? kSamplesForRounding : kSamplesForOwnErrors, change);
}

Candidate refine_weights(const Request& request, const Workbench& bench, Candidate candidate) {
  for (const Refinement refine : kWeightRefinements) candidate = refine(request, bench, std::move(candidate));
  return candidate;
}

}  // namespace octile
