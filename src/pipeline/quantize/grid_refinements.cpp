// The methods that choose grids and roundings. Each is worked out on the fitting samples and judged on others.

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

#include "core/text.h"
#include "pipeline/quantize/refinements.h"
#include "pipeline/quantize/stages.h"
#include "quant/methods/equalization.h"
#include "quant/methods/smoothing.h"
#include "quant/model/operator_traits.h"
#include "quant/thresholds.h"

namespace octile {
namespace {

// The passes through the model that each may take, for each of the job's samples.
constexpr double kPassesToGatherAgain = 0.25;
constexpr double kPassesForRanges = 0.75;
constexpr double kPassesForBiases = 0.1;

constexpr double kNeverClip = 1e6;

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

/// `best` with these factors too, and with the histograms that they change gathered from up to `most` samples. Its Plan
/// is yet to be made again.
Candidate equalized(const Workbench& bench, Candidate best, const std::vector<Equalization>& entries,
                    std::int64_t most) {
  const Basis& before = *best.basis;
  Basis after{before.model, before.statistics};
  const auto changed = equalize(after.model, entries);
  const GraphIndex index(before.model.graph);
  std::map<std::string, std::string> sources;  // The result of a new Mul stems from its input.
  std::vector<std::string> tensors;
  for (const Node& node : after.model.graph.nodes) {
    for (const std::string& tensor : node.outputs) {
      if (!changed.contains(tensor)) continue;
      const std::string& source = index.producer(tensor) < 0 ? node.inputs[0] : tensor;
      if (before.statistics.tensors.contains(source)) sources[tensors.emplace_back(tensor)] = source;
    }
  }
  GatherOptions options = bench.gather;
  options.title = "Equalizing";
  for (const std::string& tensor : tensors) after.statistics.tensors.erase(tensor);
  const Dataset some = first_samples(bench, std::min(most, affordable_passes(bench, best, kPassesToGatherAgain)));
  for (auto& [tensor, histogram] : gather_histograms(after.model, tensors, some, options)) {
    restore_extremes(histogram, before.statistics.tensors.at(sources.at(tensor)), changed.at(tensor));
    after.statistics.tensors[tensor] = std::move(histogram);
  }
  best.basis = std::make_shared<const Basis>(std::move(after));
  best.plan.equalizations.insert(best.plan.equalizations.end(), entries.begin(), entries.end());
  return best;
}

/// A range that the user fixed refers to the values of the model as it was given.
bool has_fixed_ranges(const Choices& choices) {
  return std::ranges::any_of(choices.input_calibrators,
                             [](const auto& rule) { return rule.second.kind == Calibrator::Kind::Fixed; });
}

bool is_wanted(const Request& request, Method method) {
  // FP8 is as fine for small values as for large ones, so ranges hardly matter.
  if (request.target.weights.float8 && method != Method::BiasCorrection) return false;
  return request.imitation ? request.imitation->methods.contains(method) : request.options.effort != Effort::Fast;
}

/// After SiLU, HardSwish or GELU a symmetric grid wastes nearly half of its levels.
Candidate shift_lopsided_grids(const Request& /*request*/, const Workbench& bench, Candidate best) {
  if (!bench.target.mixes_formats || merged(best.judged).worst_sqnr_db() >= kAmpleDb) return best;
  Choices choices = best.choices;
  choices.zero_points = true;
  Candidate proposed = with_choices(bench, best, choices);
  const auto shifted = std::ranges::count_if(proposed.plan.tensors,
                                             [](const TensorPlan& tensor) { return tensor.grid.zero_point != 0; });
  if (shifted == 0) return best;
  return keep_if_better("Giving " + counted(shifted, "tensor") + " a zero point", Burden::NoHarm, bench,
                        std::move(best), std::move(proposed));
}

Candidate balance_rounding(const Request& /*request*/, const Workbench& bench, Candidate best) {
  const auto convolves = [](const Node& node) { return has_trait(node, Trait::Convolves); };
  if (std::ranges::none_of(bench.measurable.graph.nodes, convolves)) return best;
  Choices choices = best.choices;
  choices.balanced_rounding = true;
  return keep_if_better("Balanced rounding", Burden::NoHarm, bench, best, with_choices(bench, best, choices));
}

Candidate equalize_channels(const Request& request, const Workbench& bench, Candidate best) {
  constexpr std::int64_t kMostSamples = 96;
  if (has_fixed_ranges(best.choices)) return best;
  const Basis& basis = *best.basis;
  std::vector<std::string> left_alone;
  if (is_wanted(request, Method::Smoothing)) {
    for (const SmoothingSite& site : find_smoothing_sites(basis.model, bench.target, best.choices))
      left_alone.push_back(site.tensor);
  }
  const std::vector<Equalization> entries =
      plan_equalizations(basis.model, basis.statistics, bench.target.weights.per_channel, left_alone);
  if (entries.empty()) return best;
  // It takes the room that quiet channels have for rare peaks, which few samples show. So it gets the benefit of the
  // doubt only where it usually wins much: for grouped layers, and for weights that share one scale.
  const auto is_grouped = [](const Node& node) {
    return has_trait(node, Trait::Convolves) && node.integer("group", 1) > 1;
  };
  const bool promises = !bench.target.weights.per_channel || std::ranges::any_of(basis.model.graph.nodes, is_grouped);
  const Burden burden = promises ? burden_while_poor(best) : Burden::Gain;
  return keep_if_better("Equalizing " + counted(std::ssize(entries), "layer"), burden, bench, best,
                        with_choices(bench, equalized(bench, best, entries, kMostSamples), best.choices));
}

Candidate smooth_outliers(const Request& /*request*/, const Workbench& bench, Candidate best) {
  if (has_fixed_ranges(best.choices)) return best;
  const Basis& basis = *best.basis;
  std::vector<SmoothingSite> sites = find_smoothing_sites(basis.model, bench.target, best.choices);
  if (sites.empty()) return best;
  if (merged(best.judged).worst_sqnr_db() >= kAmpleDb)
    std::erase_if(sites, [](const SmoothingSite& site) { return !site.folds; });
  const SampleSets& samples = bench.samples.value();
  std::vector<Batch> unseen = read_batches(samples.dataset, samples.judging, bench.model, bench.testbed.threads);
  std::ranges::move(padded_copies(unseen), std::back_inserter(unseen));
  const std::vector<Equalization> entries =
      plan_smoothing(bench.testbed, unseen, basis.model, sites, basis.statistics, bench.target, best.choices);
  if (entries.empty()) return best;
  // The strengths were chosen for the whole range, and clipping would hit the outliers, which weigh the most. So "auto"
  // needs little more of the new histograms than their ends.
  const Candidate proposed =
      equalized(bench, best, entries, best.choices.calibrator.kind == Calibrator::Kind::Auto ? 16 : 96);
  std::set<std::string> smoothed;
  for (const Equalization& entry : entries) smoothed.insert(entry.tensor);
  std::set<std::string> readers;
  for (const SmoothingSite& site : sites) {
    if (smoothed.contains(site.tensor)) readers.insert(basis.model.graph.nodes[site.readers[0].node].name);
  }
  Choices choices = best.choices;
  for (const Node& node : proposed.basis->model.graph.nodes) {
    if (readers.contains(node.name)) choices.clipping_weights[node.inputs[0]] = kNeverClip;
  }
  return keep_if_better("Smoothing " + counted(std::ssize(entries), "tensor"), Burden::Gain, bench, best,
                        with_choices(bench, proposed, choices));
}

Candidate weigh_clipping(const Request& /*request*/, const Workbench& bench, Candidate best) {
  Choices choices = best.choices;
  if (choices.calibrator.kind != Calibrator::Kind::Auto || choices.has_low_bits()) return best;
  const Basis& basis = *best.basis;
  std::vector<GridGroup> groups = arrange(basis.model.graph, bench.target, basis.statistics, choices).groups;
  const auto is_settled = [&](const std::string& tensor) { return choices.clipping_weights.contains(tensor); };
  std::erase_if(groups, [&](const GridGroup& group) { return std::ranges::any_of(group.members, is_settled); });
  auto weights = measure_clipping_weights(bench.testbed, probe_samples(bench, best, kPassesForRanges), basis.model,
                                          groups, basis.statistics, activation_format(bench.target, choices));
  // The few judging samples seldom hold the rare peaks that a wider range protects, so they get no say in that.
  const auto widens = [&](const auto& entry) { return entry.second > choices.calibrator.clipping_weight; };
  std::ranges::copy_if(weights, std::inserter(choices.clipping_weights, choices.clipping_weights.end()), widens);
  if (std::erase_if(weights, widens) > 0) best = with_choices(bench, std::move(best), choices);
  if (weights.empty()) return best;
  choices.clipping_weights.merge(weights);
  return keep_if_better("Narrowing ranges by their effect", Burden::Gain, bench, best,
                        with_choices(bench, best, choices));
}

constexpr std::array<std::pair<Method, Refinement>, 6> kGridRefinements{{
    {Method::ZeroPoints, shift_lopsided_grids},
    {Method::BalancedRounding, balance_rounding},
    {Method::Equalization, equalize_channels},
    {Method::Smoothing, smooth_outliers},
    {Method::Ranges, weigh_clipping},
    {Method::BiasCorrection, correct_biases},
}};

}  // namespace

std::map<std::string, std::vector<float>> measure_biases(const Workbench& bench, const Candidate& candidate,
                                                         const Plan& plan) {
  constexpr std::int64_t kMostSamples = 32;
  constexpr double kEnoughValues = 1e9;  // A large image has enough of them in each channel.
  const auto enough = static_cast<std::int64_t>(std::ceil(kEnoughValues / (candidate.values_per_sample + 1)));
  const std::int64_t samples = std::min({affordable_passes(bench, candidate, kPassesForBiases), enough, kMostSamples});
  return measure_bias_corrections(bench.testbed, first_batches(bench, samples), candidate.basis->model, plan);
}

Burden burden_while_poor(const Candidate& judged) {
  const double sqnr_db = merged(judged.judged).worst_sqnr_db(kClassCreditDb);
  return sqnr_db >= kGoodDb ? Burden::Gain : sqnr_db >= kPoorDb ? Burden::NoHarm : Burden::LittleHarm;
}

Candidate correct_biases(const Request& /*request*/, const Workbench& bench, Candidate best) {
  Choices choices = best.choices;
  choices.bias_corrections = measure_biases(bench, best, best.plan);
  if (choices.bias_corrections.empty()) return best;
  return keep_if_better("Bias correction", Burden::NoHarm, bench, best, with_choices(bench, best, choices));
}

Candidate refine_grids(const Request& request, const Workbench& bench, Candidate candidate) {
  for (const auto& [method, refine] : kGridRefinements) {
    if (!is_wanted(request, method)) continue;
    candidate = refine(request, bench, judged(bench, std::move(candidate)));
  }
  return candidate;
}

}  // namespace octile
