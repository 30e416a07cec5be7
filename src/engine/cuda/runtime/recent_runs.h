#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "engine/cuda/runtime/resources.h"

namespace octile::cuda {

/// The sizes and addresses of recent runs. A graph has both built in, and callers usually rotate among a few addresses.
class RecentRuns {
 public:
  struct Run {
    std::uint64_t key = 0;
    std::vector<void*> io;
    int count = 0;
    Graph graph;  ///< Null until one is recorded.
  };

  [[nodiscard]] bool has_graph(std::uint64_t key, std::span<void* const> io) const {
    const auto known = find(key, io);
    return known != runs_.end() && known->graph;
  }

  /// Counts one more.
  Run& add(std::uint64_t key, std::span<void* const> io) {
    if (const auto known = find(key, io); known != runs_.end()) {
      runs_.splice(runs_.begin(), runs_, known);
    } else {
      runs_.push_front({key, {io.begin(), io.end()}});
      std::size_t all = 0;
      std::size_t alike = 0;
      runs_.remove_if(
          [&](const Run& run) { return ++all > kMostRuns || (run.key == key && ++alike > kMostAddresses); });
    }
    ++runs_.front().count;
    return runs_.front();
  }

  void clear() { runs_.clear(); }

 private:
  static constexpr std::size_t kMostRuns = 256;
  static constexpr std::size_t kMostAddresses = 16;  ///< For one set of sizes.

  [[nodiscard]] std::list<Run>::const_iterator find(std::uint64_t key, std::span<void* const> io) const {
    return std::ranges::find_if(runs_,
                                [&](const Run& run) { return run.key == key && std::ranges::equal(run.io, io); });
  }

  std::list<Run> runs_;  ///< The most recent first.
};

}  // namespace octile::cuda
