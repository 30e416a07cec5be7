#pragma once

// The processes that work on one job. Each runs the same code, and they meet in these calls, in the same order.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace octile {

/// What MPI or torch.distributed provides. One thread uses it. A call throws if a process has gone.
class Collective {
 public:
  virtual ~Collective() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// What each process gave, by rank.
  virtual std::vector<std::string> all_gather(std::string_view bytes) = 0;
  /// Replaces each value by its sum over the processes. All give equally many, and all get the same bits.
  virtual void sum(std::span<float> values) = 0;
  /// Makes the other processes fail too. It may end this one with `status`.
  virtual void abort(int status) noexcept = 0;
};

/// The processes of this job: only this one, until a front end has called `set_world`.
Collective& world();
/// Null leaves the group.
void set_world(std::unique_ptr<Collective> processes);

/// Whether this process writes the files.
inline bool is_first_rank() { return world().rank() == 0; }

/// Positions from `begin` up to `end`.
struct Share {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// One process's part of `count` items. The parts cover them all and differ in size by at most one; some may be empty.
Share share_of(std::int64_t count, int rank, int size);
inline Share own_share(std::int64_t count) { return share_of(count, world().rank(), world().size()); }

/// Waits for every process, and throws unless all give the same `hash`. `what` completes "they differ in".
void require_agreement(std::uint64_t hash, std::string_view what);

}  // namespace octile
