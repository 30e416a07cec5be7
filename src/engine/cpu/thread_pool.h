#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace octile::cpu {

/// Threads for jobs that last microseconds.
///
/// Each thread starts on its own share of a job's tasks, so that it meets the data it wrote in the last job, and then
/// helps with the others'. A job waits for its tasks and never for a thread: one that sleeps or is descheduled holds
/// up at most the task it has begun. Idle threads spin briefly, then sleep.
class ThreadPool {
 public:
  /// `threads` counts the caller's. The others start with the first job.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  [[nodiscard]] int threads() const { return static_cast<int>(shares_.size()); }

  /// Calls `work(task, thread)` for each task below `tasks`; the caller is thread 0. `work` must not throw. A caller
  /// that finds the pool busy with another's job does all of its own.
  template <typename Work>
  void run(std::int64_t tasks, const Work& work) {
    run(tasks, {&work, [](const void* context, std::int64_t task, int thread) {
                  (*static_cast<const Work*>(context))(task, thread);
                }});
  }

 private:
  struct Job {
    const void* context = nullptr;
    void (*call)(const void* context, std::int64_t task, int thread) = nullptr;
  };
  /// The tasks that nobody has begun: the first in the low half, and one past the last in the high half.
  struct alignas(64) Share {
    std::atomic<std::uint64_t> range{0};
  };

  void run(std::int64_t tasks, Job job);
  void start_workers();
  void take_part(int thread);
  void serve(int thread);

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::atomic<bool> busy_{false};
  std::atomic<bool> stopping_{false};
  alignas(64) Job job_;
  std::atomic<std::uint32_t> jobs_started_{0};
  alignas(64) std::atomic<std::uint32_t> unfinished_{0};
};

}  // namespace octile::cpu
