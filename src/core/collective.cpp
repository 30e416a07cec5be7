#include "core/collective.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace octile {
namespace {

class Alone final : public Collective {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  std::vector<std::string> all_gather(std::string_view bytes) override { return {std::string(bytes)}; }
  void sum(std::span<float> /*values*/) override {}
  void abort(int /*status*/) noexcept override {}
};

/// Not destroyed at exit: a process that fails must not wait there for the others.
Collective* joined_world = nullptr;

}  // namespace

Collective& world() {
  static Alone alone;
  return joined_world ? *joined_world : alone;
}

void set_world(std::unique_ptr<Collective> processes) {
  const std::unique_ptr<Collective> left(std::exchange(joined_world, processes.release()));
}

Share share_of(std::int64_t count, int rank, int size) {
  const auto start = [&](std::int64_t part) { return part * (count / size) + std::min(part, count % size); };
  return {start(rank), start(rank + 1)};
}

void require_agreement(std::uint64_t hash, std::string_view what) {
  const std::vector<std::string> hashes = world().all_gather(std::to_string(hash));
  const auto other = std::ranges::find_if(hashes, [&](const std::string& text) { return text != hashes.front(); });
  if (other == hashes.end()) return;
  fail_input(
      "Ranks 0 and {} differ in {}. Give every process the same arguments, files and kind of device, or set "
      "OCTILE_LAUNCHER=none to let each do a job of its own.",
      other - hashes.begin(), what);
}

}  // namespace octile
