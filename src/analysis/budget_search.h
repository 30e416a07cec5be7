#pragma once

// Which nodes to keep in float so that a loss stays within a budget. Nothing here knows of models.

#include <functional>
#include <vector>

#include "octile/budget.h"

namespace octile {

constexpr int kMostSearchEvaluations = 24;
constexpr int kMostConfirmations = 5;

/// Positions in the ranking, rising.
using Spared = std::vector<int>;

struct BudgetProblem {
  double allowed = 0;
  double aim = 0;  ///< What the search holds a choice to: less, so that it also passes on the confirming samples.
  /// The harm of each node that may stay in float, those first that do the most for the time that INT8 saves in them.
  /// It is asked at most once, and only if some node has to.
  std::function<std::vector<double>()> rank;
  /// The loss with these nodes in float. It is asked at most once for each set and phase.
  std::function<double(const Spared&, BudgetPhase)> loss;
  /// Whether to accept, without a search, a model that needs no float node on the confirming samples.
  bool confirm_first = false;
};

struct BudgetChoice {
  Spared spared;
  double loss = 0;  ///< Where it was confirmed. Above `allowed`, it is the least that any attempt had.
  int evaluations = 0;
  int confirmations = 0;  ///< Those of them that were on the confirming samples.
};

/// Bisects for the shortest start of the ranking that reaches the aim, and drops from it the nodes that
/// are not needed. If the confirmation fails, it starts again and leaves less harm, usually half. The last attempt
/// spares every node.
BudgetChoice search_budget(const BudgetProblem& problem);

}  // namespace octile
