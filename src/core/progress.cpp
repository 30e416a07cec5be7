#include "core/progress.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <indicators/progress_bar.hpp>
#include <iostream>
#include <mutex>
#include <optional>
#include <utility>

#include "core/log.h"

namespace octile {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr Seconds kBarInterval{0.1};
constexpr Seconds kLineInterval{10.0};

}  // namespace

struct Progress::State {
  std::string label;
  std::int64_t total = 0;
  std::int64_t done = 0;
  Clock::time_point start = Clock::now();
  Clock::time_point last_shown = start;
  int exceptions_at_start = std::uncaught_exceptions();
  std::optional<indicators::ProgressBar> bar;
  std::mutex mutex;

  [[nodiscard]] double elapsed() const { return Seconds(Clock::now() - start).count(); }

  void show() {
    const double left = elapsed() * static_cast<double>(total - done) / static_cast<double>(done);
    const std::string state = formatted("{}/{}, {:.0f} s left", done, total, left);
    if (!bar) return note("{}: {}", label, state);
    bar->set_option(indicators::option::PostfixText{state});
    bar->set_progress(static_cast<std::size_t>(done));
  }
};

Progress::Progress(std::string label, std::int64_t total) {
  if (verbosity() < Verbosity::Notes) return;
  state_ = std::make_unique<State>();
  state_->label = std::move(label);
  state_->total = total;
  if (!standard_error_is_terminal()) return;
  namespace option = indicators::option;
  state_->bar.emplace(option::PrefixText{state_->label + " "}, option::BarWidth{30}, option::Stream{std::cerr},
                      option::MaxProgress{static_cast<std::size_t>(std::max<std::int64_t>(total, 1))});
}

Progress::~Progress() {
  if (!state_ || std::uncaught_exceptions() > state_->exceptions_at_start) return;
  note("{}: {}/{} in {:.1f} s", state_->label, state_->done, state_->total, state_->elapsed());
}

void Progress::advance(std::int64_t steps) {
  if (!state_ || steps <= 0) return;
  const std::scoped_lock lock(state_->mutex);
  state_->done += steps;
  const Clock::time_point now = Clock::now();
  if (state_->done >= state_->total || now - state_->last_shown < (state_->bar ? kBarInterval : kLineInterval)) return;
  state_->last_shown = now;
  state_->show();
}

}  // namespace octile
