#include "quant/methods/search.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <ranges>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "graph/edit.h"
#include "quant/measuring/probes.h"
#include "quant/methods/equalization.h"
#include "quant/methods/smoothing.h"
#include "quant/plan/qdq_writer.h"

namespace octile {
namespace {

/// Under this SQNR, decisions start to change, and a little speed is worth giving up.
constexpr double kGoodDb = 25;
constexpr double kPoorDb = 20;
constexpr double kClassCreditDb = 5;  // For scores of many classes, most of which decide nothing.
constexpr double kAimDb = 30;         // Leaves room for samples that are harder than the few kept out.
constexpr double kSecondAimDb = 40;
constexpr double kAmpleDb = 35;        // Not worth even a Mul.
constexpr double kFloatBudget = 0.12;  // Of the multiply-adds.
constexpr double kPoorFloatBudget = 0.18;
constexpr double kNeverClip = 1e6;
constexpr double kLargestFloatShare = 0.9;

bool is_wanted(const Candidate& candidate, Refinement step) {
  return !candidate.refinements || candidate.refinements->contains(step);
}

/// Roughly the share of the run time that one of so many `nodes` stands for. Any float node also costs conversions and
/// a launch, however small it is.
double cost_of(const Sensitivity& node, std::size_t nodes) {
  return (node.multiply_adds + node.elements + 1 / static_cast<double>(nodes)) / 3;
}

double total_harm(const std::vector<Sensitivity>& nodes) {
  double total = 0;
  for (const Sensitivity& node : nodes) total += node.harm;
  return total;
}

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

std::span<const std::int64_t> first_samples(const SearchContext& context, std::int64_t count) {
  const std::vector<std::int64_t>& all = context.samples.calibration;
  return std::span(all).first(std::min(count * context.thoroughness, std::ssize(all)));
}

/// If the samples differ in size, they also come padded, to the largest among these and the kept-out ones.
std::vector<Batch> first_batches(const SearchContext& context, const Model& model, std::int64_t count) {
  std::vector<Batch> all =
      read_batches(context.samples.dataset, first_samples(context, count), model, context.testbed.threads);
  std::ranges::move(padded_copies(all, context.kept_out.batches), std::back_inserter(all));
  return all;
}

/// So many that probing each of `places` costs about as much as calibration did.
std::vector<Batch> batches_for_probes(const SearchContext& context, const Model& model, std::size_t places) {
  const std::size_t affordable = context.samples.calibration.size() * 3 / (4 * places + 1);
  return first_batches(context, model, std::clamp<std::int64_t>(static_cast<std::int64_t>(affordable), 8, 32));
}

/// What it takes for a change to be kept.
enum class Burden : std::uint8_t { NoHarm, Gain };

class Search {
 public:
  Search(const SearchContext& context, Candidate& candidate)
      : context_(context), unequalized_(candidate.model), best_(candidate) {
    adopt(measure_with(best_, best_.choices));
  }

  void balance_rounding() {
    const auto convolves = [](const Node& node) { return is_one_of(node, {"Conv", "ConvTranspose"}); };
    if (std::ranges::none_of(best_.model.graph.nodes, convolves)) return;
    Choices choices = best_.choices;
    choices.balanced_rounding = true;
    judge("Balanced rounding", std::move(choices), Burden::NoHarm);
  }

  void equalize_channels() {
    if (has_fixed_ranges()) return;
    std::vector<std::string> left_alone;
    if (is_wanted(best_, Refinement::Smoothing)) {
      for (const SmoothingSite& site : smoothing_sites()) left_alone.push_back(site.tensor);
    }
    const std::vector<Equalization> entries =
        plan_equalizations(best_.model, best_.statistics, context_.target.weights.per_channel, left_alone);
    if (entries.empty()) return;
    // Outputs that are poor anyway have little to lose to a rare peak, and likely a layer that hides the gain.
    const Burden burden = is_good() ? Burden::Gain : Burden::NoHarm;
    judge("Equalizing " + counted(std::ssize(entries), "layer"), equalized(entries, 96), burden);
  }

  void smooth_outliers() {
    if (has_fixed_ranges()) return;
    std::vector<SmoothingSite> sites = smoothing_sites();
    if (quality_.worst_sqnr_db() >= kAmpleDb)
      std::erase_if(sites, [](const SmoothingSite& site) { return !site.folds; });
    const std::vector<Equalization> entries = plan_smoothing(context_.testbed, context_.kept_out.batches, best_.model,
                                                             sites, best_.statistics, context_.target, best_.choices);
    if (entries.empty()) return;
    Candidate candidate = equalized(entries, best_.choices.calibrator.kind == Calibrator::Kind::Auto ? 16 : 96);
    // The strengths were chosen for the whole range, and clipping would hit the outliers, which weigh the most.
    std::set<std::string> smoothed;
    for (const Equalization& entry : entries) smoothed.insert(entry.tensor);
    std::set<std::string> readers;
    for (const SmoothingSite& site : sites) {
      if (smoothed.contains(site.tensor)) readers.insert(best_.model.graph.nodes[site.readers[0].node].name);
    }
    for (const Node& node : candidate.model.graph.nodes) {
      if (readers.contains(node.name)) candidate.choices.clipping_weights[node.inputs[0]] = kNeverClip;
    }
    judge("Smoothing " + counted(std::ssize(entries), "tensor"), std::move(candidate), Burden::Gain);
  }

  void weigh_clipping() {
    if (best_.choices.calibrator.kind != Calibrator::Kind::Auto || best_.choices.has_low_bits()) return;
    std::vector<GridGroup> groups = arrange(best_.model.graph, context_.target, best_.statistics, best_.choices).groups;
    const auto is_settled = [&](const std::string& tensor) { return best_.choices.clipping_weights.contains(tensor); };
    std::erase_if(groups, [&](const GridGroup& group) { return std::ranges::any_of(group.members, is_settled); });
    if (groups.empty()) return;
    auto weights = measure_clipping_weights(context_.testbed, batches_for_probes(context_, best_.model, groups.size()),
                                            best_.model, groups, best_.statistics, context_.target.activations);
    // The few kept-out samples seldom hold the rare peaks that a wider range protects, so they get no say in that.
    const auto widens = [&](const auto& entry) { return entry.second > best_.choices.calibrator.clipping_weight; };
    std::ranges::copy_if(weights, std::inserter(best_.choices.clipping_weights, best_.choices.clipping_weights.end()),
                         widens);
    if (std::erase_if(weights, widens) > 0) adopt(measure_with(best_, best_.choices));
    if (weights.empty()) return;
    Choices choices = best_.choices;
    choices.clipping_weights.merge(weights);
    judge("Narrowing ranges by their effect", std::move(choices), Burden::Gain);
  }

  void correct_biases() {
    bias_corrections_ = measure_bias_corrections(context_.testbed, first_batches(context_, best_.model, 32),
                                                 best_.model, plan_of(best_, best_.choices));
    judge_bias_corrections();
  }

  /// Gives up the layers that do the most harm for their cost, within a budget.
  void spare_sensitive_layers() {
    if (context_.target.integer_only || best_.choices.has_low_bits() || is_good()) return;
    const std::vector<Sensitivity> ranking = rank_for_float(context_, best_);
    const double start_db = quality_.worst_sqnr_db(kClassCreditDb);
    const double credit_db = start_db - quality_.worst_sqnr_db();
    const std::size_t float_nodes = best_.choices.float_nodes.size();
    // Errors that repeat at every pixel can cancel, so a choice may gain less than its nodes' own harms promise.
    std::size_t tried = 0;
    for (const double aim_db : {kAimDb, kSecondAimDb}) {
      const std::vector<Sensitivity> nodes = choose_float_nodes(ranking, start_db, aim_db);
      if (nodes.size() <= tried || quality_.worst_sqnr_db() + credit_db >= kGoodDb) continue;
      tried = nodes.size();
      Choices choices = with_float_nodes(best_.choices, nodes, total_harm(ranking));
      const auto added = std::ssize(choices.float_nodes) - std::ssize(best_.choices.float_nodes);
      judge("Keeping " + counted(added, "sensitive node") + " in float", std::move(choices), Burden::Gain);
    }
    if (best_.choices.float_nodes.size() == float_nodes) return;
    drop_idle_smoothing();
    // The nodes that are now in float may have been all that spoke against it.
    judge_bias_corrections();
  }

  /// Finds by bisection the shortest start of the ranking that, kept in float, leaves no output collapsed.
  void repair_collapse() {
    if (!quality_.has_collapsed()) return;
    const std::vector<Sensitivity> ranking = rank_for_float(context_, best_);
    const double total = total_harm(ranking);
    const Choices start = best_.choices;
    std::size_t too_few = 0;
    std::size_t enough = ranking.size() + 1;
    while (enough - too_few > 1) {
      const std::size_t count = std::min(2 * too_few + 1, (too_few + enough) / 2);
      Choices choices = with_float_nodes(start, std::span(ranking).first(count), total);
      std::vector<Comparison> by_sample = measure_with(best_, choices);
      if (merged(by_sample).has_collapsed()) {
        too_few = count;
        continue;
      }
      enough = count;
      best_.choices = std::move(choices);
      adopt(std::move(by_sample));
    }
    if (quality_.has_collapsed()) return;
    notes_.push_back(formatted("Keeping {} in float repaired an output that had lost most of its signal.",
                               counted(static_cast<std::int64_t>(enough), "node")));
  }

  std::vector<std::string> notes() && { return std::move(notes_); }

 private:
  [[nodiscard]] bool is_good() const { return quality_.worst_sqnr_db(kClassCreditDb) >= kGoodDb; }

  [[nodiscard]] Plan plan_of(const Candidate& candidate, const Choices& choices) const {
    return make_plan(candidate.model.graph, context_.target, candidate.statistics, choices);
  }

  [[nodiscard]] std::vector<Comparison> measure_with(const Candidate& candidate, const Choices& choices) const {
    return measure_each(context_.testbed, context_.kept_out,
                        apply_plan(candidate.model, plan_of(candidate, choices), context_.target.weights));
  }

  void adopt(std::vector<Comparison> by_sample) {
    by_sample_ = std::move(by_sample);
    quality_ = merged(by_sample_);
  }

  void judge(const std::string& title, Candidate candidate, Burden burden) {
    if (adopt_if_better(title, measure_with(candidate, candidate.choices), burden)) best_ = std::move(candidate);
  }

  /// Spares a copy of the statistics.
  void judge(const std::string& title, Choices choices, Burden burden) {
    if (adopt_if_better(title, measure_with(best_, choices), burden)) best_.choices = std::move(choices);
  }

  void judge_bias_corrections() {
    if (bias_corrections_.empty() || best_.choices.bias_corrections == bias_corrections_) return;
    Choices choices = best_.choices;
    choices.bias_corrections = bias_corrections_;
    judge("Bias correction", std::move(choices), Burden::NoHarm);
  }

  bool adopt_if_better(const std::string& title, std::vector<Comparison> by_sample, Burden burden) {
    const auto [db, chance] = loss_change(by_sample_, by_sample);
    const bool gains = db < -chance && merged(by_sample).loss() < quality_.loss();
    const bool keep = burden == Burden::NoHarm ? db <= chance : gains;
    note("{} changes the error by {:+.1f} ± {:.1f} dB: {}", title, db, chance, keep ? "kept" : "not kept");
    if (!keep) return false;
    if (db < -std::max(chance, 0.1)) notes_.push_back(formatted("{} cut the error by {:.1f} dB.", title, -db));
    adopt(std::move(by_sample));
    return true;
  }

  /// A range that the user fixed refers to the values of the model as it was given.
  [[nodiscard]] bool has_fixed_ranges() const {
    return std::ranges::any_of(best_.choices.input_calibrators,
                               [](const auto& rule) { return rule.second.kind == Calibrator::Kind::Fixed; });
  }

  [[nodiscard]] std::vector<SmoothingSite> smoothing_sites() const {
    return find_smoothing_sites(best_.model, context_.target, best_.choices);
  }

  /// The best candidate with these factors too, and with the histograms that they change gathered from some samples.
  [[nodiscard]] Candidate equalized(const std::vector<Equalization>& entries, std::int64_t samples) const {
    Candidate candidate = best_;
    candidate.equalizations.insert(candidate.equalizations.end(), entries.begin(), entries.end());
    const auto changed = equalize(candidate.model, entries);
    const GraphIndex before(best_.model.graph);
    std::map<std::string, std::string> sources;  // The result of a new Mul stems from its input.
    for (const Node& node : candidate.model.graph.nodes) {
      for (const std::string& tensor : node.outputs) {
        if (!changed.contains(tensor)) continue;
        const std::string& source = before.producer(tensor) < 0 ? node.inputs[0] : tensor;
        if (best_.statistics.tensors.contains(source)) sources[tensor] = source;
      }
    }
    std::vector<std::string> tensors;
    std::ranges::copy(std::views::keys(sources), std::back_inserter(tensors));
    GatherOptions options = context_.gather;
    options.title = "Equalizing";
    for (const std::string& tensor : tensors) candidate.statistics.tensors.erase(tensor);
    const Dataset some = subset_of(context_.samples.dataset, first_samples(context_, samples));
    for (auto& [tensor, histogram] : gather_histograms(candidate.model, tensors, some, options)) {
      restore_extremes(histogram, best_.statistics.tensors.at(sources.at(tensor)), changed.at(tensor));
      candidate.statistics.tensors[tensor] = std::move(histogram);
    }
    return candidate;
  }

  /// Removes each Mul of smoothing that only float layers read.
  void drop_idle_smoothing() {
    const Graph& graph = best_.model.graph;
    const GraphIndex index(graph);
    const GraphIndex before(unequalized_.graph);
    const auto is_float = [&](int reader) { return best_.choices.float_nodes.contains(graph.nodes[reader].name); };
    std::set<std::string> idle;
    for (const Node& node : graph.nodes) {
      const bool is_new = node.is("Mul") && before.producer(node.outputs[0]) < 0;
      if (is_new && std::ranges::all_of(index.consumers(node.outputs[0]), is_float)) idle.insert(node.inputs[0]);
    }
    if (idle.empty()) return;
    std::erase_if(best_.equalizations, [&](const Equalization& entry) { return idle.contains(entry.tensor); });
    best_.model = unequalized_;
    equalize(best_.model, best_.equalizations);
  }

  static Choices with_float_nodes(Choices choices, std::span<const Sensitivity> nodes, double total) {
    for (const Sensitivity& node : nodes) {
      const double share = total > 0 ? node.harm / total : 0;
      choices.float_nodes[node.node] = formatted("in INT8 it causes {} of the outputs' error",
                                                 share < 0.01 ? "under 1%" : formatted("{:.0f}%", 100 * share));
    }
    return choices;
  }

  const SearchContext& context_;
  Model unequalized_;
  Candidate& best_;
  std::map<std::string, std::vector<float>> bias_corrections_;  ///< As measured, whether kept or not.
  std::vector<Comparison> by_sample_;
  Comparison quality_;  ///< Their sum.
  std::vector<std::string> notes_;
};

}  // namespace

std::vector<Sensitivity> rank_for_float(const SearchContext& context, const Candidate& candidate) {
  const Model& model = candidate.model;
  const Arrangement current = arrange(model.graph, context.target, candidate.statistics, candidate.choices);
  const Plan plan = make_plan(model.graph, context.target, candidate.statistics, candidate.choices);
  const auto is_settled = [&](const Node& node) { return candidate.choices.int8_nodes.contains(node.name); };
  if (std::ranges::all_of(model.graph.nodes, is_settled)) return {};
  std::vector<Sensitivity> nodes = measure_sensitivities(
      context.testbed, batches_for_probes(context, model, current.groups.size() / 2), model, plan, current.placement);
  std::erase_if(nodes, [&](const Sensitivity& node) { return candidate.choices.int8_nodes.contains(node.node); });
  std::ranges::stable_sort(nodes, std::greater{},
                           [&](const Sensitivity& node) { return node.harm / cost_of(node, nodes.size()); });
  return nodes;
}

std::vector<Sensitivity> choose_float_nodes(const std::vector<Sensitivity>& ranking, double start_db, double aim_db) {
  const double total = total_harm(ranking);
  const double enough = total * std::pow(10.0, (start_db - aim_db) / 10);
  const bool is_poor = start_db < kPoorDb;
  const double usual_budget = is_poor ? kPoorFloatBudget : kFloatBudget;
  double left = total;
  double spent = 0;
  std::vector<Sensitivity> chosen;
  // No choice within the budget can make up for a node that causes most of the error.
  const auto dominates = [&](const Sensitivity& node) { return node.harm > left / 2; };
  const auto choose = [&](const Sensitivity& node) {
    const bool fits = spent + node.multiply_adds <= (dominates(node) ? kLargestFloatShare : usual_budget);
    if (left <= enough || !fits || node.harm < left * cost_of(node, ranking.size())) return false;
    chosen.push_back(node);
    left -= node.harm;
    spent += node.multiply_adds;
    return true;
  };
  std::vector<Sensitivity> passed_over;
  for (const Sensitivity& node : ranking) {
    if (!choose(node)) passed_over.push_back(node);
  }
  // One of these may dominate only now that later ones are gone.
  std::ranges::stable_sort(passed_over, std::greater{}, &Sensitivity::harm);
  for (const Sensitivity& node : passed_over) {
    if (dominates(node)) choose(node);
  }
  // A tolerable error that is spread too evenly to be halved is not worth any speed.
  if (left > total / 2 && !is_poor) chosen.clear();
  return chosen;
}

std::vector<std::string> refine(const SearchContext& context, Candidate& candidate) {
  Search search(context, candidate);
  if (is_wanted(candidate, Refinement::Rounding)) search.balance_rounding();
  if (is_wanted(candidate, Refinement::Equalization)) search.equalize_channels();
  if (is_wanted(candidate, Refinement::Smoothing)) search.smooth_outliers();
  if (is_wanted(candidate, Refinement::Ranges)) search.weigh_clipping();
  if (is_wanted(candidate, Refinement::BiasCorrection)) search.correct_biases();
  if (is_wanted(candidate, Refinement::FloatLayers) && context.spares_layers) search.spare_sensitive_layers();
  return std::move(search).notes();
}

std::vector<std::string> repair(const SearchContext& context, Candidate& candidate) {
  Search search(context, candidate);
  search.repair_collapse();
  return std::move(search).notes();
}

}  // namespace octile
