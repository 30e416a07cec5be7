#include "core/parallel.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace octile {

void for_each_in_parallel(std::int64_t count, int threads, const std::function<void(std::int64_t, int)>& work) {
  std::atomic<std::int64_t> next = 0;
  std::mutex mutex;
  std::int64_t failed_item = count;
  std::exception_ptr failure;
  const auto take_items = [&](int worker) {
    for (std::int64_t item = next++; item < count; item = next++) {
      try {
        work(item, worker);
      } catch (...) {
        next = count;
        const std::lock_guard lock(mutex);
        if (item < failed_item) failure = std::current_exception();
        failed_item = std::min(failed_item, item);
      }
    }
  };
  {
    std::vector<std::jthread> others;
    for (int worker = 1; worker < std::min<std::int64_t>(threads, count); ++worker)
      others.emplace_back(take_items, worker);
    take_items(0);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace octile
