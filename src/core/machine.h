#pragma once

namespace octile {

/// `requested` if positive, else the cores this process may use: its affinity mask, capped by its cgroup's CPU quota.
int resolve_threads(int requested);

}  // namespace octile
