#include "engine/cpu/thread_pool.h"

#include <chrono>
#include <limits>
#include <optional>
#include <system_error>

namespace octile::cpu {
namespace {

/// Longer than the wait between two kernels, and about what it costs to sleep and be woken a few times.
constexpr std::chrono::microseconds kSpinTime{200};
constexpr std::uint64_t kLastOne = std::uint64_t{1} << 32;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

/// Returns the first value of `word` that satisfies `done`.
template <typename Done>
std::uint32_t await(const std::atomic<std::uint32_t>& word, const Done& done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1;; ++spins) {
    const std::uint32_t value = word.load(std::memory_order_acquire);
    if (done(value)) return value;
    relax();
    if (spins % 32 == 0 && std::chrono::steady_clock::now() > deadline) word.wait(value);
  }
}

/// The owner takes from the front and others from the back, so that each keeps to neighbouring tasks.
std::optional<std::uint32_t> claim(std::atomic<std::uint64_t>& range, bool own) {
  std::uint64_t seen = range.load(std::memory_order_relaxed);
  while (true) {
    const auto first = static_cast<std::uint32_t>(seen);
    const auto end = static_cast<std::uint32_t>(seen >> 32);
    if (first == end) return std::nullopt;
    if (range.compare_exchange_weak(seen, own ? seen + 1 : seen - kLastOne, std::memory_order_acquire)) {
      return own ? first : end - 1;
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) { workers_.reserve(threads); }

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++jobs_started_;
  jobs_started_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(std::int64_t tasks, Job job) {
  if (threads() == 1 || tasks == 1 || tasks > std::numeric_limits<std::uint32_t>::max() || busy_.exchange(true)) {
    for (std::int64_t task = 0; task < tasks; ++task) job.call(job.context, task, 0);
    return;
  }
  if (jobs_started_ == 0 && workers_.empty()) start_workers();

  job_ = job;
  unfinished_.store(static_cast<std::uint32_t>(tasks), std::memory_order_relaxed);
  const auto boundary = [&](int thread) -> std::uint64_t { return (tasks * thread + threads() - 1) / threads(); };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].range.store(boundary(thread) + boundary(thread + 1) * kLastOne, std::memory_order_release);
  }
  ++jobs_started_;
  jobs_started_.notify_all();
  take_part(0);
  await(unfinished_, [](std::uint32_t left) { return left == 0; });
  busy_.store(false, std::memory_order_release);
}

void ThreadPool::start_workers() {
  try {
    for (int thread = 1; thread < threads(); ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (const std::system_error&) {
    return;  // The threads that did start take over the shares of those that the system refused.
  }
}

/// A job cannot end while one of its tasks is claimed, so `job_` is safe to read after a claim, however late.
void ThreadPool::take_part(int thread) {
  std::uint32_t finished = 0;
  for (int distance = 0; distance < threads(); ++distance) {
    Share& share = shares_[(thread + distance) % threads()];
    while (const std::optional<std::uint32_t> task = claim(share.range, distance == 0)) {
      job_.call(job_.context, *task, thread);
      ++finished;
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
}

void ThreadPool::serve(int thread) {
  std::uint32_t seen = 0;
  while (true) {
    seen = await(jobs_started_, [&](std::uint32_t started) { return started != seen; });
    if (stopping_) return;
    take_part(thread);
  }
}

}  // namespace octile::cpu
