#pragma once

// The one way in which measurement takes a layer out of INT8. Each node has a harm there and a cost on a higher rung,
// and a goal says how much harm may be left.

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "analysis/budget_search.h"
#include "pipeline/quantize/candidate.h"

namespace octile {

enum class Rung : std::uint8_t {
  Wide,  ///< 16-bit activations.
  Float,
  /// A grid for each token where that takes away most of the harm. Else wide, between float tensors, for a layer with
  /// many weights that bear 8 bits. Else float.
  Cheapest,
};

/// The nodes that could go up, those first that do the most harm for what they cost.
using Ladder = std::vector<Sensitivity>;

struct Goal {
  /// 0 for the float model. It may leave what it measured in the candidate.
  std::function<double(Candidate&, BudgetPhase)> loss;
  double allowed = 0;  ///< A candidate with no more loss is left as it is.
  double aim = 0;      ///< Less than that, so that a choice also holds on other samples.
  /// The part of the ladder that the goal may spend, in the order in which it does.
  std::function<Ladder(Ladder)> affordable;
  std::string reason;          ///< For the Plan. If it is empty, each node's share of the error.
  ProbeSamples samples;        ///< On which the nodes are ranked. If it is empty, some of the fitting samples.
  bool confirms_first = true;  ///< As in BudgetProblem.
  Rung rung = Rung::Float;
};

struct Precisions {
  Candidate candidate;  ///< The closest to the goal, if none meets it.
  BudgetChoice choice;
};

/// Takes as few nodes up to the goal's rung as meet it.
Precisions choose_precisions(const Goal& goal, const Workbench& bench, const Candidate& start);

/// With these nodes in float too, each for its reason.
Candidate with_float_nodes(const Workbench& bench, const Candidate& candidate,
                           const std::map<std::string, std::string>& nodes);

/// The first nodes of `ladder` that are worth their cost to an output at `start_db`, and fit the share of the
/// multiply-adds that may go to float unasked. That share is `discount` times the usual one.
Ladder worthwhile_part(const Ladder& ladder, double start_db, double discount = 1);

// The user's goals. The first two refuse, before any long work, what the model, the samples or the target do not allow.

void require_usable_budget(const Request& request, const Workbench& bench);
void require_tunable(const Request& request, const Workbench& bench);
/// Sets `Candidate::budget`. Candidates run as `engine` says.
Candidate meet_budget(const Request& request, const Workbench& bench, const EngineOptions& engine,
                      const Candidate& candidate);

}  // namespace octile
