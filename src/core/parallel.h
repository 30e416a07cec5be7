#pragma once

#include <cstdint>
#include <functional>

namespace octile {

/// Calls `work(item, worker)` for each item below `count`, on up to `threads` threads that are numbered from 0. If
/// calls throw, the exception of the first such item is rethrown, as in a plain loop.
void for_each_in_parallel(std::int64_t count, int threads, const std::function<void(std::int64_t, int)>& work);

}  // namespace octile
