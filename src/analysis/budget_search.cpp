#include "analysis/budget_search.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

namespace octile {
namespace {

/// Among so many, one node more or less makes no difference.
constexpr int kManyNodes = 64;

Spared first_nodes(int count) {
  Spared nodes(count);
  std::iota(nodes.begin(), nodes.end(), 0);
  return nodes;
}

/// The least count in [low, high] that passes, if `high` does. Small answers, the usual ones, take the fewest tries.
int least_passing(int low, int high, const std::function<bool(int)>& passes) {
  for (int stride = 0; low + low / kManyNodes < high; stride = 2 * stride + 1) {
    const int count = std::min(low + std::max(stride / 2, low / 4), (low + high) / 2);
    if (passes(count)) {
      high = count;
    } else {
      low = count + 1;
    }
  }
  return high;
}

class BudgetSearch {
 public:
  explicit BudgetSearch(const BudgetProblem& problem) : problem_(problem) {}

  BudgetChoice run() && {
    if (problem_.confirm_first || passes({}, false)) confirm({});
    if (confirmed_.empty() || confirmed_.back().loss > problem_.allowed) {
      harms_ = problem_.rank();
      count_ = static_cast<int>(harms_.size());
    }
    while (!is_done()) {
      if (!confirmed_.empty()) harm_limit_ = harm_left(confirmed_.back().spared) * next_share();
      confirm(std::ssize(confirmed_) + 1 < kMostConfirmations ? propose() : first_nodes(count_));
    }
    const auto best = std::ranges::min_element(confirmed_, {}, &BudgetChoice::loss);
    const int confirmations = static_cast<int>(confirmed_.size());
    return {best->spared, best->loss, static_cast<int>(searched_.size()) + confirmations, confirmations};
  }

 private:
  [[nodiscard]] bool is_done() const {
    return !confirmed_.empty() &&
           (confirmed_.back().loss <= problem_.allowed || std::ssize(confirmed_.back().spared) == count_);
  }

  /// Of the harm that a failed attempt left. Only a first, narrow miss gets a smaller step than a half.
  [[nodiscard]] double next_share() const {
    return confirmed_.size() > 1 ? 0.5 : std::max(problem_.aim / confirmed_.back().loss, 0.5);
  }

  [[nodiscard]] double harm_left(const Spared& spared) const {
    double harm = 0;
    for (int node = 0; node < count_; ++node) harm += std::ranges::binary_search(spared, node) ? 0 : harms_[node];
    return harm;
  }

  /// Once the evaluations have run out, gives `otherwise` for a set that may pass.
  bool passes(const Spared& spared, bool otherwise) {
    if (harm_left(spared) >= harm_limit_) return false;
    if (!searched_.contains(spared)) {
      if (std::ssize(searched_) == kMostSearchEvaluations) return otherwise;
      searched_[spared] = problem_.loss(spared, BudgetPhase::Search);
    }
    return searched_.at(spared) <= problem_.aim;
  }

  Spared propose() {
    if (!passes(first_nodes(count_), true)) return first_nodes(count_);
    int fewest = 0;
    while (fewest < count_ && harm_left(first_nodes(fewest)) >= harm_limit_) ++fewest;
    const int count = least_passing(fewest, count_, [&](int nodes) { return passes(first_nodes(nodes), true); });
    if (count < 2 || count > kManyNodes) return first_nodes(count);
    // The last node tipped the balance. Cheap ones before it may be there only for their rank.
    const auto with_last = [&](int nodes) {
      Spared spared = first_nodes(nodes);
      spared.push_back(count - 1);
      return spared;
    };
    return with_last(least_passing(0, count - 1, [&](int nodes) { return passes(with_last(nodes), false); }));
  }

  void confirm(const Spared& spared) { confirmed_.push_back({spared, problem_.loss(spared, BudgetPhase::Confirm)}); }

  const BudgetProblem& problem_;
  std::vector<double> harms_;
  int count_ = 0;
  double harm_limit_ = std::numeric_limits<double>::infinity();
  std::map<Spared, double> searched_;
  std::vector<BudgetChoice> confirmed_;
};

}  // namespace

BudgetChoice search_budget(const BudgetProblem& problem) { return BudgetSearch(problem).run(); }

}  // namespace octile
