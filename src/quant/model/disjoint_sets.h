#pragma once

#include <cstddef>
#include <numeric>
#include <vector>

namespace octile {

/// Union-find over the numbers from 0.
class DisjointSets {
 public:
  explicit DisjointSets(std::size_t size = 0) : parents_(size) { std::iota(parents_.begin(), parents_.end(), 0); }

  [[nodiscard]] std::size_t size() const { return parents_.size(); }
  int add() { return parents_.emplace_back(static_cast<int>(parents_.size())); }

  int find(int member) {
    while (parents_[member] != member) member = parents_[member] = parents_[parents_[member]];
    return member;
  }

  /// The set of `into` keeps its representative.
  void join(int from, int into) {
    const int root = find(into);
    parents_[find(from)] = root;
  }

 private:
  std::vector<int> parents_;
};

}  // namespace octile
