#pragma once

#include <vector>

#include "engine/runner.h"

namespace octile {

/// Warms up, then times `runner` on `feed` for about `seconds`.
Timing time_runs(Runner& runner, Backend& backend, const TensorMap& feed, const std::vector<TensorSpec>& outputs,
                 double seconds);

/// As `Session::replay`, without the memory.
Replay time_passes(Session& session, const std::vector<TensorMap>& feeds, double seconds);

}  // namespace octile
