#include "quant/search.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "quant/equalization.h"
#include "quant/probes.h"
#include "quant/qdq_writer.h"

namespace octile {
namespace {

/// Under this SQNR, decisions start to change, and a little speed is worth giving up.
constexpr double kGoodDb = 25;
constexpr double kPoorDb = 20;
constexpr double kAimDb = 30;          // Leaves room for samples that are harder than the few kept out.
constexpr double kFloatBudget = 0.18;  // Of the multiply-adds.
constexpr double kLargestFloatShare = 0.9;

double decibels(double ratio) { return 10 * std::log10(ratio); }

/// Roughly the share of the run time that a node stands for.
double cost_of(const Sensitivity& node) { return (node.multiply_adds + node.elements) / 2; }

/// The histogram of an equalized tensor comes from some samples, but its extremes are known for all.
void restore_extremes(Histogram& histogram, const Histogram& before, const std::vector<float>& factors) {
  if (before.channel_max.size() != factors.size()) return;
  std::vector<float> extremes;
  for (const auto* side : {&before.channel_min, &before.channel_max}) {
    for (std::size_t channel = 0; channel < factors.size(); ++channel) {
      const float extreme = (*side)[channel] * factors[channel];
      if (extreme < histogram.min || extreme > histogram.max) extremes.push_back(extreme);
    }
  }
  add_to_histogram(histogram, Tensor::from({std::ssize(extremes)}, extremes), -1);
}

class Search {
 public:
  Search(const SearchContext& context, Candidate& candidate)
      : context_(context), best_(candidate), quality_(measure_candidate(candidate)) {}

  void balance_rounding() {
    Candidate candidate = best_;
    candidate.choices.balanced_rounding = true;
    keep_if_better("Balanced rounding", std::move(candidate));
  }

  void equalize_channels() {
    // A range that the user fixed refers to the values of the model as it was given.
    const auto is_fixed = [](const auto& rule) { return rule.second.kind == Calibrator::Kind::Fixed; };
    if (std::ranges::any_of(best_.choices.input_calibrators, is_fixed)) return;
    Candidate candidate = best_;
    candidate.equalizations = plan_equalizations(best_.model, best_.statistics, context_.target.weights.per_channel);
    if (candidate.equalizations.empty()) return;
    const auto changed = equalize(candidate.model, candidate.equalizations);
    std::vector<std::string> tensors;
    for (const auto& [tensor, factors] : changed) {
      if (best_.statistics.tensors.contains(tensor)) tensors.push_back(tensor);
    }
    GatherOptions options = context_.gather;
    options.title = "Equalizing";
    const Dataset samples = subset_of(context_.samples.dataset, first_samples(96));
    for (auto& [tensor, histogram] : gather_histograms(candidate.model, tensors, samples, options)) {
      restore_extremes(histogram, best_.statistics.tensors.at(tensor), changed.at(tensor));
      candidate.statistics.tensors[tensor] = std::move(histogram);
    }
    const std::string title = "Equalizing " + counted(std::ssize(candidate.equalizations), "layer");
    keep_if_better(title, std::move(candidate));
  }

  void weigh_clipping() {
    if (best_.choices.calibrator.kind != Calibrator::Kind::Auto) return;
    const std::vector<GridGroup> groups = arrangement().groups;
    const auto weights = measure_clipping_weights(context_.testbed, batches_for_probes(groups.size()), best_.model,
                                                  groups, best_.statistics, context_.target.activations);
    // The few kept-out samples seldom hold the rare peaks that a wider range protects, so they get no say in that.
    for (const auto& [tensor, weight] : weights) {
      if (weight > best_.choices.calibrator.clipping_weight) best_.choices.clipping_weights[tensor] = weight;
    }
    if (!best_.choices.clipping_weights.empty()) quality_ = measure_candidate(best_);
    if (best_.choices.clipping_weights.size() == weights.size()) return;
    Candidate candidate = best_;
    candidate.choices.clipping_weights = weights;
    keep_if_better("Narrowing ranges by their effect", std::move(candidate));
  }

  void correct_biases() {
    Candidate candidate = best_;
    candidate.choices.bias_corrections =
        measure_bias_corrections(context_.testbed, batches(32), best_.model, plan_of(best_));
    if (!candidate.choices.bias_corrections.empty()) keep_if_better("Bias correction", std::move(candidate));
  }

  /// Gives up the layers that do the most harm for their cost, within a budget.
  void spare_sensitive_layers() {
    if (context_.target.integer_only || quality_.worst_sqnr_db() >= kGoodDb) return;
    const std::vector<Sensitivity> ranking = ranked_nodes();
    double total = 0;
    for (const Sensitivity& node : ranking) total += node.harm;
    const double enough = total * std::pow(10.0, (quality_.worst_sqnr_db() - kAimDb) / 10);
    double left = total;
    double spent = 0;
    Candidate candidate = best_;
    std::int64_t count = 0;
    for (const Sensitivity& node : ranking) {
      if (left <= enough) break;
      // No choice within the budget can make up for a node that causes most of the error.
      const double budget = node.harm > left / 2 ? kLargestFloatShare : kFloatBudget;
      if (spent + node.multiply_adds > budget || node.harm < left * cost_of(node)) continue;
      keep_in_float(candidate, node, total);
      left -= node.harm;
      spent += node.multiply_adds;
      ++count;
    }
    // A tolerable error that is spread too evenly to be halved is not worth any speed.
    if (count == 0 || (left > total / 2 && quality_.worst_sqnr_db() >= kPoorDb)) return;
    keep_if_better("Keeping " + counted(count, "sensitive node") + " in float", std::move(candidate));
  }

  /// Finds by bisection the shortest start of the ranking that, kept in float, leaves no output collapsed.
  void repair_collapse() {
    if (!quality_.has_collapsed()) return;
    const std::vector<Sensitivity> ranking = ranked_nodes();
    double total = 0;
    for (const Sensitivity& node : ranking) total += node.harm;
    const Candidate start = best_;
    std::size_t too_few = 0;
    std::size_t enough = ranking.size() + 1;
    while (enough - too_few > 1) {
      const std::size_t count = std::min(2 * too_few + 1, (too_few + enough) / 2);
      Candidate candidate = start;
      for (const Sensitivity& node : std::span(ranking).first(count)) keep_in_float(candidate, node, total);
      Comparison quality = measure_candidate(candidate);
      if (quality.has_collapsed()) {
        too_few = count;
        continue;
      }
      enough = count;
      best_ = std::move(candidate);
      quality_ = std::move(quality);
    }
    if (quality_.has_collapsed()) return;
    notes_.push_back(formatted("An output had collapsed; keeping {} in float repaired it.",
                               counted(static_cast<std::int64_t>(enough), "node")));
  }

  std::vector<std::string> notes() && { return std::move(notes_); }

 private:
  [[nodiscard]] Plan plan_of(const Candidate& candidate) const {
    return make_plan(candidate.model.graph, context_.target, candidate.statistics, candidate.choices);
  }

  [[nodiscard]] Arrangement arrangement() const {
    return arrange(best_.model.graph, context_.target, best_.statistics, best_.choices);
  }

  [[nodiscard]] Comparison measure_candidate(const Candidate& candidate) const {
    return measure(context_.testbed, context_.kept_out,
                   apply_plan(candidate.model, plan_of(candidate), context_.target.weights));
  }

  void keep_if_better(const std::string& title, Candidate candidate) {
    Comparison quality = measure_candidate(candidate);
    const bool better = quality.loss() < quality_.loss();
    note("{}: {}", title, better ? "kept" : "no better, not kept");
    if (!better) return;
    notes_.push_back(formatted("{} cut the error by {:.1f} dB.", title, decibels(quality_.loss() / quality.loss())));
    best_ = std::move(candidate);
    quality_ = std::move(quality);
  }

  [[nodiscard]] std::span<const std::int64_t> first_samples(std::int64_t count) const {
    const std::vector<std::int64_t>& all = context_.samples.calibration;
    return std::span(all).first(std::min(count * context_.thoroughness, std::ssize(all)));
  }

  [[nodiscard]] std::vector<Batch> batches(std::int64_t count) const {
    return read_batches(context_.samples.dataset, first_samples(count), best_.model, context_.testbed.threads);
  }

  /// So many that probing each of `places` costs about as much as calibration did.
  [[nodiscard]] std::vector<Batch> batches_for_probes(std::size_t places) const {
    const std::size_t affordable = context_.samples.calibration.size() * 3 / (4 * places + 1);
    return batches(std::clamp<std::int64_t>(static_cast<std::int64_t>(affordable), 8, 32));
  }

  /// The nodes that may go to float, those first that do the most harm for what they cost.
  [[nodiscard]] std::vector<Sensitivity> ranked_nodes() const {
    const Arrangement current = arrangement();
    std::vector<Sensitivity> nodes =
        measure_sensitivities(context_.testbed, batches_for_probes(current.groups.size() / 2), best_.model,
                              plan_of(best_), current.placement);
    // Any float node also costs conversions and a launch, however small it is.
    const double overhead = 0.5 / static_cast<double>(nodes.size() + 1);
    std::erase_if(nodes, [&](const Sensitivity& node) { return best_.choices.int8_nodes.contains(node.node); });
    std::ranges::stable_sort(nodes, std::greater{},
                             [&](const Sensitivity& node) { return node.harm / (cost_of(node) + overhead); });
    return nodes;
  }

  static void keep_in_float(Candidate& candidate, const Sensitivity& node, double total_harm) {
    const double share = total_harm > 0 ? node.harm / total_harm : 0;
    candidate.choices.float_nodes[node.node] =
        formatted("in INT8 it causes {:.0f}% of the outputs' error", 100 * share);
  }

  const SearchContext& context_;
  Candidate& best_;
  Comparison quality_;
  std::vector<std::string> notes_;
};

}  // namespace

std::vector<std::string> refine(const SearchContext& context, Candidate& candidate) {
  Search search(context, candidate);
  search.balance_rounding();
  search.equalize_channels();
  search.weigh_clipping();
  search.correct_biases();
  search.spare_sensitive_layers();
  return std::move(search).notes();
}

std::vector<std::string> repair(const SearchContext& context, Candidate& candidate) {
  Search search(context, candidate);
  search.repair_collapse();
  return std::move(search).notes();
}

}  // namespace octile
