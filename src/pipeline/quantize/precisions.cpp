#include "pipeline/quantize/precisions.h"

#include <algorithm>
#include <cmath>

#include "core/log.h"
#include "core/text.h"
#include "pipeline/quantize/refinements.h"
#include "pipeline/quantize/stages.h"
#include "quant/model/layers.h"
#include "quant/thresholds.h"

namespace octile {
namespace {

/// The passes through the model that ranking may take, for each of the job's samples.
constexpr double kPassesForRanking = 1;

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

double noise_at(double sqnr_db) { return std::pow(10.0, -sqnr_db / 10); }

void sort_by_worth(Ladder& ladder, std::size_t nodes) {
  std::ranges::stable_sort(ladder, std::greater{},
                           [&](const Sensitivity& node) { return node.harm / cost_of(node, nodes); });
}

/// Takes each node in turn that is worth its cost and still fits.
Ladder take_in_turn(const Ladder& ladder, double start_db, double discount) {
  const double total = total_harm(ladder);
  const double usual_share = discount * (start_db < kDoubtfulDb ? kPoorFloatShare : kFloatShare);
  // Errors that repeat at every pixel can cancel, so a choice may gain far less than its nodes' own harms promise.
  constexpr double kLargestPromiseDb = kAimDb + 12;
  const double enough = total * noise_at(kLargestPromiseDb - start_db);
  double left = total;
  double spent = 0;
  double spent_as_usual = 0;
  Ladder chosen;
  // No choice within the usual share can make up for a node that causes most of the error. Mere doubt about
  // an output that measures as good is not worth that much speed.
  const auto dominates = [&](const Sensitivity& node) { return node.harm > left / 2 && start_db < kGoodDb; };
  const auto choose = [&](const Sensitivity& node) {
    // Such a node leaves the usual share to the others, which would else find none left however small they are.
    const double usual_part = dominates(node) ? 0 : node.multiply_adds;
    const double most = dominates(node) ? kDominantFloatShare : std::max(kDominantFloatShare, usual_share);
    const bool fits = spent_as_usual + usual_part <= usual_share && spent + node.multiply_adds <= most;
    if (left <= enough || !fits || node.harm * discount < left * cost_of(node, ladder.size())) return false;
    chosen.push_back(node);
    left -= node.harm;
    spent += node.multiply_adds;
    spent_as_usual += usual_part;
    return true;
  };
  // One that was passed over may be worth it, or dominate, once later ones are gone.
  Ladder rest = ladder;
  for (bool takes_more = true; takes_more;) takes_more = std::erase_if(rest, choose) > 0;
  return chosen;
}

/// Those in INT8 that compute, and that no rule holds there.
std::vector<int> movable_nodes(const Workbench& bench, const Candidate& candidate) {
  const Basis& basis = *candidate.basis;
  const Placement placement = arrange(basis.model.graph, bench.target, basis.statistics, candidate.choices).placement;
  std::vector<int> positions;
  for (int position = 0; const NodePlacement& node : placement.nodes) {
    const Node& source = basis.model.graph.nodes[position];
    const bool is_held = candidate.choices.int8_nodes.contains(source.name);
    const bool is_8bit =
        !node.quantized_inputs.empty() || is_per_token(basis.model.graph, bench.target, candidate.choices, source);
    // A Concat that must write integers puts all its inputs on one grid.
    const bool computes = !node.moves_data || (node.quantized_inputs.size() > 1 && !node.results.empty());
    if (is_8bit && computes && !is_held) positions.push_back(position);
    ++position;
  }
  return positions;
}

Ladder ladder_of(const Workbench& bench, const Candidate& candidate, const ProbeSamples& samples, Rung rung) {
  const std::vector<int> positions = movable_nodes(bench, candidate);
  if (positions.empty()) return {};
  // Weights that were learned for the errors of earlier layers would do harm in a twin of one layer.
  const Basis& basis = *candidate.basis;
  Plan plan = rung == Rung::Cheapest
                  ? candidate.plan
                  : make_plan(basis.model.graph, bench.target, basis.statistics, candidate.choices, &basis.grids);
  for (LayerPlan& layer : plan.layers) {
    if (rung != Rung::Wide) break;
    // More bits for activations leave the weights' error as it is.
    layer.weights.reset();
    layer.bias_correction.clear();
  }
  Ladder ladder = measure_sensitivities(bench.testbed, samples, basis.model, plan, positions);
  sort_by_worth(ladder, ladder.size());
  return ladder;
}

/// Against 16 bits. Finding the grids writes and reads each input value once more, which a narrow product cannot win
/// back.
bool gains_speed_from_token_grids(const Graph& graph, const Node& node) {
  if (!reads_tokens(graph, node)) return false;
  const Shape& shape = graph.constant(node.inputs[1])->shape();
  return static_cast<double>(shape[weight_layout(graph, node)->axis]) > 2 * kMultiplyAddsPerValue;
}

/// The products on `ladder` that a grid for each token relieves of most of their harm. Their entries get that
/// lower cost. `batches` are those that ranked them.
std::set<std::string> find_token_layers(const Workbench& bench, const Candidate& start,
                                        const std::vector<Batch>& batches, Ladder& ladder) {
  const Model& model = start.basis->model;
  Choices choices = start.choices;
  std::vector<int> positions;
  for (int position = 0; const Node& node : model.graph.nodes) {
    const auto ranked = std::ranges::find(ladder, node.name, &Sensitivity::node);
    const bool matters = ranked != ladder.end() && ranked->harm > noise_at(kAmpleDb) * cost_of(*ranked, ladder.size());
    if (matters && gains_speed_from_token_grids(model.graph, node) && choices.token_nodes.insert(node.name).second) {
      positions.push_back(position);
      choices.bias_corrections.erase(node.name);
    }
    ++position;
  }
  std::set<std::string> layers;
  if (positions.empty()) return layers;
  const Plan plan = with_choices(bench, start, choices).plan;
  for (const Sensitivity& rest :
       measure_sensitivities(bench.testbed, [&](std::size_t) { return batches; }, model, plan, positions)) {
    Sensitivity& layer = *std::ranges::find(ladder, rest.node, &Sensitivity::node);
    if (rest.harm > kMostHarmOnTokenGrids * layer.harm) continue;
    layer.multiply_adds *= kCostOfTokenGrids;
    layers.insert(layer.node);
  }
  sort_by_worth(ladder, ladder.size());
  return layers;
}

/// `start`'s choices, with 8-bit weights for those of `nodes` whose weights take some room, as far as all of them
/// together add little to the error that is `left`. Their inputs get 16 bits if that adds little too. `start` loses
/// the learned weights of those that do so only with the nearest ones.
Choices with_wide_layers(const Workbench& bench, Candidate& start, const Ladder& nodes, double left) {
  constexpr std::int64_t kLeastWeights = 4096;
  const Model& model = start.basis->model;
  Choices choices = start.choices;
  std::vector<int> open;
  std::map<std::string, double> weight_counts;
  for (int position = 0; const Node& node : model.graph.nodes) {
    const std::optional<WeightLayout> layout = weight_layout(model.graph, node);
    const std::int64_t count = layout ? model.graph.constant(node.inputs[layout->input])->size() : 0;
    if (count >= kLeastWeights && std::ranges::count(nodes, node.name, &Sensitivity::node) > 0) {
      open.push_back(position);
      weight_counts[node.name] = static_cast<double>(count);
      choices.wide_nodes.insert(node.name);
      choices.bias_corrections.erase(node.name);
    }
    ++position;
  }
  double room = kToleratedWeightsShare * std::max(left, noise_at(kAimDb));
  const auto settle_harmless = [&](const Candidate& candidate) {
    if (open.empty()) return;
    Ladder layers = measure_sensitivities(bench.testbed, probe_samples(bench, start, kPassesForRanking / 4), model,
                                          with_choices(bench, candidate, choices).plan, open);
    std::ranges::stable_sort(layers, {},
                             [&](const Sensitivity& layer) { return layer.harm / weight_counts.at(layer.node); });
    for (const Sensitivity& layer : layers) {
      if (layer.harm > room) continue;
      room -= layer.harm;
      std::erase_if(open, [&](int position) { return model.graph.nodes[position].name == layer.node; });
    }
  };
  settle_harmless(start);
  // GPTQ may have fitted a layer to its few largest inputs, unnoticed while their grid did far more harm.
  Candidate nearest = start;
  for (const int position : open) nearest.plan.learned.erase(model.graph.nodes[position].name);
  if (nearest.plan.learned.size() < start.plan.learned.size()) {
    std::vector<int> settled = open;
    settle_harmless(nearest);
    std::erase_if(settled, [&](int position) { return std::ranges::count(open, position) > 0; });
    for (const int position : settled) start.plan.learned.erase(model.graph.nodes[position].name);
  }
  for (const int position : open) choices.float_inputs.insert(model.graph.nodes[position].name);
  settle_harmless(start);
  for (const int position : open) choices.wide_nodes.erase(model.graph.nodes[position].name);
  return choices;
}

std::string share_as_reason(double share) {
  return formatted("in INT8 it causes {} of the outputs' error",
                   share >= 0.01 ? formatted("{:.0f}%", 100 * share) : "under 1%");
}

/// Of the worst output. Where the samples leave doubt, it counts as one standard error worse than they show.
double cautious_sqnr_db(std::span<const Comparison> samples, double class_credit_db) {
  const Comparison total = merged(samples);
  return total.worst_sqnr_db(class_credit_db, total.standard_errors_db(samples));
}

double cautious_loss(const Workbench& bench, Candidate& candidate, double class_credit_db = kClassCreditDb) {
  candidate = judged(bench, std::move(candidate));
  return noise_at(cautious_sqnr_db(candidate.judged, class_credit_db));
}

std::string title_of(const Precisions& chosen, const std::string& noun) {
  const std::vector<LayerPlan>& layers = chosen.candidate.plan.layers;
  return formatted("Keeping {} in float{}{}", counted(std::ssize(chosen.choice.spared), noun),
                   std::ranges::any_of(layers, &LayerPlan::is_wide_alone) ? " or 16 bits" : "",
                   std::ranges::any_of(layers, &LayerPlan::per_token) ? " or on a grid for each token" : "");
}

/// How many times cheaper a share of the multiply-adds is to give up than in a model that does little but multiply.
/// Thin layers spend most of their time on reading and writing values, whatever the precision of their products.
double discount_of(const Basis& basis) {
  constexpr double kUsualShareOfProducts = 0.75;
  const Graph& graph = basis.model.graph;
  double values = 0;
  double multiply_adds = 1;
  for (const Node& node : graph.nodes) {
    const std::optional<WeightLayout> layout = weight_layout(graph, node);
    if (!layout) continue;
    const auto seen = basis.statistics.tensors.find(node.inputs[layout->data_input()]);
    if (seen == basis.statistics.tensors.end() || seen->second.channel_max.empty()) continue;
    const auto count = static_cast<double>(count_of(seen->second));
    const std::int64_t per_result = node.is("Conv") ? element_count(node.attribute("strides", Shape{})) : 1;
    values += count;
    multiply_adds += count * static_cast<double>(graph.constant(node.inputs[layout->input])->size()) /
                     static_cast<double>(std::ssize(seen->second.channel_max) * per_result);
  }
  return std::max(1.0, kUsualShareOfProducts * (1 + kMultiplyAddsPerValue * values / multiply_adds));
}

/// Gives up the layers that do the most harm for their cost, as far as that is worth it.
Candidate spare_sensitive_layers(const Workbench& bench, const Candidate& start, Rung rung, double discount,
                                 double start_db) {
  const double credit_db = kClassCreditDb / discount;
  const Goal goal{.loss = [&](Candidate& candidate, BudgetPhase) { return cautious_loss(bench, candidate, credit_db); },
                  .allowed = noise_at(discount > kCheapDiscount ? kAimDb : kGoodDb),
                  .aim = noise_at(kAimDb),
                  .affordable = [&](const Ladder& ladder) { return worthwhile_part(ladder, start_db, discount); },
                  .rung = rung};
  Precisions chosen = choose_precisions(goal, bench, start);
  if (chosen.choice.spared.empty()) return start;
  const std::string title = title_of(chosen, "sensitive node");
  return keep_if_better(title, Burden::Gain, bench, start, std::move(chosen.candidate));
}

/// A collapse may come from a rare peak, which other samples would not show.
std::vector<Batch> worst_batches(const Workbench& bench, const Candidate& candidate, std::size_t count) {
  const Comparison all = merged(candidate.judged);
  std::multimap<double, const Batch*, std::greater<>> by_loss;
  for (std::size_t i = 0; i < candidate.judged.size(); ++i)
    by_loss.emplace(candidate.judged[i].loss_within(all), &bench.judging.batches[i]);
  std::vector<Batch> batches;
  for (const auto& [loss, batch] : by_loss) {
    if (batches.size() < count) batches.push_back(*batch);
  }
  return batches;
}

/// Gives up as many as it takes until no output has collapsed.
Candidate repair_collapse(const Workbench& bench, const Candidate& start, Rung rung) {
  const Goal goal{.loss =
                      [&](Candidate& candidate, BudgetPhase) {
                        candidate = judged(bench, std::move(candidate));
                        return noise_at(merged(candidate.judged).margin_db());
                      },
                  .allowed = noise_at(0),
                  .aim = noise_at(kRepairMarginDb),
                  .affordable = std::identity(),
                  .samples =
                      [&](std::size_t reruns) {
                        return worst_batches(bench, start,
                                             probe_samples(bench, start, kPassesForRanking)(reruns).size());
                      },
                  .rung = rung};
  Precisions chosen = choose_precisions(goal, bench, start);
  if (chosen.choice.spared.empty() || chosen.choice.loss > goal.allowed) return start;
  chosen.candidate.remarks.repairs.push_back(
      formatted("{} repaired an output that had lost most of its signal.", title_of(chosen, "node")));
  return std::move(chosen.candidate);
}

}  // namespace

Candidate with_float_nodes(const Workbench& bench, const Candidate& candidate,
                           const std::map<std::string, std::string>& nodes) {
  if (nodes.empty()) return candidate;
  Choices choices = candidate.choices;
  for (const auto& [node, reason] : nodes) choices.float_nodes[node] = reason;
  return with_choices(bench, candidate, std::move(choices));
}

Ladder worthwhile_part(const Ladder& ladder, double start_db, double discount) {
  // One large layer can use up the share of the multiply-adds that many small ones would have spent better.
  Ladder thrifty = ladder;
  std::ranges::stable_sort(thrifty, std::greater{},
                           [](const Sensitivity& node) { return node.harm / (node.multiply_adds + 1e-4); });
  thrifty = take_in_turn(thrifty, start_db, discount);
  sort_by_worth(thrifty, ladder.size());
  const Ladder chosen = std::max(take_in_turn(ladder, start_db, discount), thrifty,
                                 [](const Ladder& a, const Ladder& b) { return total_harm(a) < total_harm(b); });
  // A tolerable error that is spread too evenly to be halved is not worth any speed.
  return total_harm(chosen) < total_harm(ladder) / 2 && start_db >= kDoubtfulDb ? Ladder{} : chosen;
}

Precisions choose_precisions(const Goal& goal, const Workbench& bench, const Candidate& start) {
  Ladder ladder;
  double total = 0;
  std::set<std::string> by_token;
  Choices wide;
  Candidate base = start;
  std::map<Spared, Candidate> tried;
  const auto rank = [&] {
    const ProbeSamples samples = goal.samples ? goal.samples : probe_samples(bench, start, kPassesForRanking);
    std::vector<Batch> batches;
    ladder = ladder_of(bench, start, [&](std::size_t reruns) { return batches = samples(reruns); }, goal.rung);
    total = total_harm(ladder);
    if (goal.rung == Rung::Cheapest) by_token = find_token_layers(bench, start, batches, ladder);
    ladder = goal.affordable(std::move(ladder));
    if (goal.rung == Rung::Cheapest) {
      Ladder leaving = ladder;
      std::erase_if(leaving, [&](const Sensitivity& node) { return by_token.contains(node.node); });
      wide = with_wide_layers(bench, base, leaving, total - total_harm(ladder));
    }
    std::vector<double> harms(ladder.size());
    std::ranges::transform(ladder, harms.begin(), &Sensitivity::harm);
    return harms;
  };
  const auto choices_for = [&](const Spared& spared) {
    Choices choices = start.choices;
    choices.float_inputs.insert(wide.float_inputs.begin(), wide.float_inputs.end());
    for (const int rung : spared) {
      const std::string& node = ladder[rung].node;
      if (goal.rung == Rung::Wide || wide.wide_nodes.contains(node)) choices.wide_nodes.insert(node);
      if (goal.rung == Rung::Wide) continue;
      choices.bias_corrections.erase(node);
      if (by_token.contains(node)) {
        choices.token_nodes.insert(node);
      } else {
        choices.float_nodes[node] = goal.reason.empty() ? share_as_reason(ladder[rung].harm / total) : goal.reason;
      }
    }
    return choices;
  };
  const auto loss = [&](const Spared& spared, BudgetPhase phase) {
    if (!tried.contains(spared))
      tried[spared] = spared.empty() ? start : with_choices(bench, base, choices_for(spared));
    return goal.loss(tried.at(spared), phase);
  };
  const BudgetChoice choice = search_budget(
      {.allowed = goal.allowed, .aim = goal.aim, .rank = rank, .loss = loss, .confirm_first = goal.confirms_first});
  return {std::move(tried.at(choice.spared)), choice};
}

Candidate try_wide_activations(const Request& request, const Workbench& bench, const Candidate& first, Candidate best) {
  if (!bench.target.has_wide_activations || request.options.effort == Effort::Fast || best.choices.has_low_bits() ||
      best.choices.activation_bits == kWideBits || cautious_loss(bench, best) <= noise_at(kGoodDb))
    return best;
  const auto with_bits = [&](const Candidate& candidate, int bits) {
    Choices choices = candidate.choices;
    choices.activation_bits = bits;
    return with_choices(bench, candidate, std::move(choices));
  };
  Candidate widest = refine_grids(request, bench, with_bits(first, kWideBits));
  if (request.options.refinement.rounding == Rounding::Auto) widest = try_gptq(request, bench, std::move(widest));
  const double aim = std::max(noise_at(kAimDb), cautious_loss(bench, widest) / noise_at(kNearlyAllDb));
  const Goal goal{.loss = [&](Candidate& candidate, BudgetPhase) { return cautious_loss(bench, candidate); },
                  .allowed = aim,
                  .aim = aim,
                  .affordable = std::identity(),
                  .rung = Rung::Wide};
  Precisions chosen = choose_precisions(goal, bench, with_bits(widest, 8));
  const auto wide = std::ranges::count_if(chosen.candidate.plan.layers, &LayerPlan::wide);
  return keep_if_better("Giving " + counted(wide, "node") + " 16-bit activations", Burden::Gain, bench, std::move(best),
                        std::move(chosen.candidate));
}

Candidate meet_default_goals(const Request& request, const Workbench& bench, const Candidate& first,
                             Candidate candidate) {
  // With fewer bits a poor output is no surprise, and the refinement of the weights is there to recover from it.
  if (candidate.choices.has_low_bits() || movable_nodes(bench, candidate).empty()) return candidate;
  const QuantizeOptions& options = request.options;
  const Target& target = bench.target;
  const bool refines = options.effort != Effort::Fast && !request.imitation;
  // A budget can only move layers to float, so 8-bit weights in wide ones must not use it up.
  const bool widens = target.mixes_formats && !target.weights.float8 && !options.budget;
  const Rung rung = widens ? Rung::Cheapest : Rung::Float;
  const double discount = widens ? discount_of(*first.basis) : 1;
  // What may be spent follows from this, or a small gain by rounding could forfeit a larger one.
  candidate = judged(bench, std::move(candidate));
  const double start_db = merged(candidate.judged).worst_sqnr_db(kClassCreditDb / discount);
  // Better rounding costs no speed, so it comes first.
  const bool may_round = options.refinement.rounding == Rounding::Auto && !request.prunes() && !target.is_simulated &&
                         !target.takes_ranges;
  if (refines && may_round && cautious_loss(bench, candidate, kClassCreditDb / discount) > noise_at(kAimDb)) {
    const Burden burden = burden_while_poor(candidate);
    candidate = try_gptq(request, bench, std::move(candidate), burden);
  }
  if (refines && !options.budget && !target.avoids_float && !target.weights.float8)
    candidate = spare_sensitive_layers(bench, judged(bench, std::move(candidate)), rung, discount, start_db);
  return repair_collapse(bench, judged(bench, std::move(candidate)), rung);
}

}  // namespace octile
