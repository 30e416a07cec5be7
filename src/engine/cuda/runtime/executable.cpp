#include "engine/cuda/runtime/executable.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/hash.h"
#include "engine/arena.h"
#include "engine/cuda/plan/in_place.h"
#include "engine/cuda/plan/problem.h"
#include "engine/cuda/runtime/launcher.h"
#include "engine/cuda/runtime/recent_runs.h"
#include "engine/cuda/runtime/tuner.h"

namespace octile::cuda {
namespace {

/// Timing kernels takes as long as hundreds of runs, so new sizes borrow the choices of the nearest ones that were
/// timed. Sizes further from those than this are timed if they stay for a few runs, or once many runs have been that
/// far.
constexpr double kNearRatio = 1.5;
constexpr int kFarStreak = 2;
constexpr int kFarRuns = 100;
/// No traffic of changing sizes repeats one so often, so the caller has settled on it.
constexpr int kSettledStreak = 32;
/// Recording a graph costs what it saves in about so many runs.
constexpr int kRunsBeforeGraph = 4;
constexpr std::size_t kProfileChain = 20;

using Tables = std::map<std::string, std::shared_ptr<Table>>;

bool is_callers(const Buffer& buffer) {
  return buffer.kind == Buffer::Kind::Input || buffer.kind == Buffer::Kind::Output;
}

/// Names a stretch of work in Nsight Systems and Nsight Compute. It costs next to nothing without them.
class NvtxRange {
 public:
  explicit NvtxRange(const char* name) { nvtxRangePushA(name); }
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange() { nvtxRangePop(); }
};

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &capture), "reading the state of the stream");
  return capture != cudaStreamCaptureStatusNone;
}

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(std::shared_ptr<Device> device, const Program& program, KernelChoices& choices)
      : device_(std::move(device)),
        program_(program),
        timed_(program.steps.size()),
        wanted_(program.steps.size()),
        addresses_(program.buffers.size()) {
    for (std::size_t i = 0; i < addresses_.size(); ++i) {
      if (program.buffers[i].kind == Buffer::Kind::Constant) addresses_[i] = upload_constant(program.buffers[i].value);
    }
    if (std::ranges::any_of(program_.steps, [](const Step& step) { return index_range(step).has_value(); }))
      *(bad_index_ = allocate_mailbox()) = 0;
    choose_kernels(choices);
    if (program.varies) prepare_other_choices();
  }

  void resize(std::uint64_t key) override {
    key_ = key;
    streak_ = 0;
    tasks_.clear();
    borrow_choices();
  }

  [[nodiscard]] bool wants_tuning() const override {
    const bool far = distance_ > kNearRatio && (streak_ >= kFarStreak || far_runs_ >= kFarRuns);
    return device_->tunes && (far || streak_ >= kSettledStreak) && !tuned_keys_.contains(key_);
  }

  void tune(KernelChoices& choices, void* stream) override {
    const DeviceScope scope(device_->ordinal);
    auto* const queue = static_cast<cudaStream_t>(stream);
    if (tuned_keys_.contains(key_) || is_capturing(queue)) return;
    check(cudaStreamSynchronize(queue), "running the model");  // Timing overwrites the working memory.
    choose_kernels(choices);
  }

  void run(std::span<void* const> io, void* stream) override {
    const DeviceScope scope(device_->ordinal);
    const NvtxRange range("octile: run");
    auto* const queue = static_cast<cudaStream_t>(stream);
    captured_ = is_capturing(queue);
    if (captured_) {
      launch_one_by_one(io, queue);
      kept_arenas_.insert(arena_);
      return;
    }
    if (tasks_.empty() && !recent_.has_graph(key_, io)) plan();  // Which may forget the recent runs.
    RecentRuns::Run& run = recent_.add(key_, io);
    if (!run.graph && (tuned_keys_.contains(key_) || streak_ > 0 || run.count >= kRunsBeforeGraph))
      run.graph = record_launches(bind_all(io), device_->machine, stream_.get(), predecessors_);
    streak_ = std::min(streak_ + 1, kSettledStreak);
    if (distance_ > kNearRatio) far_runs_ = std::min(far_runs_ + 1, kFarRuns);
    if (!run.graph) return launch_one_by_one(io, queue);
    check(cudaGraphLaunch(run.graph.get(), queue), "starting the model");
  }

  [[nodiscard]] bool was_captured() const override { return captured_; }

  std::optional<std::int64_t> take_bad_index() override {
    const std::int64_t index = bad_index_ ? std::atomic_ref(*bad_index_).exchange(0) : 0;
    return index == 0 ? std::nullopt : std::optional(index);
  }

  [[nodiscard]] std::vector<KernelInfo> kernels() const override {
    std::vector<KernelInfo> kernels;
    kernels.reserve(tasks_.size());
    for (const Task& task : tasks_) kernels.push_back({task.candidates[0].name, task.steps});
    return kernels;
  }

  /// Events between kernels would stop them from overlapping, so each is timed in a chain of its own, and the times
  /// are scaled to add up to the whole graph's.
  std::vector<double> profile(std::span<void* const> io) override {
    const DeviceScope scope(device_->ordinal);
    const std::vector<Launch> launches = bind_all(io);
    std::vector<double> milliseconds;
    milliseconds.reserve(launches.size());
    for (const Launch& launch : launches) {
      const NvtxRange range(program_.steps[tasks_[milliseconds.size()].steps.front()].name.c_str());
      milliseconds.push_back(time_launches(std::vector(kProfileChain, launch), device_->machine, stream_.get(), 3));
    }
    const double factor = time_launches(launches, device_->machine, stream_.get(), 5, predecessors_) /
                          std::reduce(milliseconds.begin(), milliseconds.end());
    for (double& share : milliseconds) share *= factor;
    take_bad_index();  // A kernel that is repeated alone reads what later ones have overwritten.
    return milliseconds;
  }

  [[nodiscard]] std::int64_t memory_bytes() const override {
    std::int64_t bytes = arena_bytes_;
    for (const auto& [key, table] : tables_) bytes += static_cast<std::int64_t>(table->bytes);
    return bytes;
  }

  [[nodiscard]] std::int64_t working_bytes() const override { return arena_bytes_; }

 private:
  Memory memory_with(Tables& tables) {
    return {.buffer = [this](int buffer) { return addresses_[buffer]; },
            .table =
                [this, &tables](const std::string& key, const std::function<Bytes()>& make) {
                  std::shared_ptr<Table>& table = tables[key];
                  if (!table) table = share_table(*device_, key, make);
                  return table->memory.get();
                },
            .bad_index = bad_index_.get()};
  }

  /// Until a run, the caller's buffers have the arena's address, which is good enough for binding.
  void place_buffers(const std::vector<Task>& tasks) {
    const std::vector<int> homes = residuals_in_place(program_);
    Order order = order_of(program_, tasks, homes);
    predecessors_ = std::move(order.predecessors);
    const ArenaPlan plan = plan_arena(program_.buffers, order.held);
    if (!arena_ || plan.bytes > arena_bytes_) {
      recent_.clear();
      const std::int64_t capacity = std::exchange(arena_, nullptr) ? with_room_to_grow(plan.bytes) : plan.bytes;
      arena_ = allocate_on_device(capacity);
      arena_bytes_ = capacity;
    }
    for (std::size_t i = 0; i < addresses_.size(); ++i) {
      if (program_.buffers[i].kind != Buffer::Kind::Constant)
        addresses_[i] = static_cast<std::byte*>(arena_.get()) + std::max<std::int64_t>(plan.offsets[homes[i]], 0);
    }
  }

  std::byte* upload_constant(const Tensor& value) {
    const std::span bytes(static_cast<const std::byte*>(value.data()), value.byte_size());
    const auto with_slack = [&] {
      Bytes padded(bytes.size() + kBufferSlack);
      std::ranges::copy(bytes, padded.begin());
      return padded;
    };
    const void* address = memory_with(tables_).table(formatted("constant {}", hash_bytes(bytes)), with_slack);
    return static_cast<std::byte*>(const_cast<void*>(address));
  }

  /// Gives the task something to read and write in place of the caller's buffers while it is timed.
  void lend_buffers(const Task& task, std::map<int, std::shared_ptr<void>>& stand_ins) {
    for (const int buffer : task.buffers) {
      if (!is_callers(program_.buffers[buffer]) || stand_ins.contains(buffer)) continue;
      stand_ins[buffer] = allocate_on_device(program_.buffers[buffer].bytes + kBufferSlack);
      addresses_[buffer] = static_cast<std::byte*>(stand_ins[buffer].get());
    }
  }

  [[nodiscard]] std::string choice_key(const std::string& problem) const {
    return formatted("{} {}: {}", device_->name, device_->kernel_set, problem);
  }

  /// Gives each task the stored choice for its problem, or else the fastest of its candidates.
  void choose_kernels(KernelChoices& choices) {
    const NvtxRange range("octile: tune");
    tasks_.clear();
    recent_.clear();
    std::ranges::fill(wanted_, "");
    std::vector<Task> tasks = plan_tasks(program_, device_->machine);
    place_buffers(tasks);
    std::map<int, std::shared_ptr<void>> stand_ins;
    std::shared_ptr<std::int64_t> wild_index = bad_index_ ? allocate_mailbox() : nullptr;  // Timing reads any bits.
    for (Task& task : tasks) {
      Tables tried;  // Keeps the winner's weights from being packed twice.
      const std::size_t chosen = task.candidates.size() == 1 ? 0 : choose(task, choices, [&] {
        lend_buffers(task, stand_ins);
        Memory memory = memory_with(tried);
        memory.bad_index = wild_index.get();
        return memory;
      });
      std::vector<TimedChoice>& timed = timed_[task.steps[0]];
      std::ranges::move(choices_of_kind(choices, choice_key(kind_of(program_, task))), std::back_inserter(timed));
      if (task.candidates.size() > 1 || !timed.empty())
        timed.insert(timed.begin(), {problem_size(program_.steps[task.steps[0]]), task.candidates[chosen].name});
      std::set<std::int64_t> sizes;
      std::erase_if(timed, [&](const TimedChoice& choice) { return !sizes.insert(choice.size).second; });
      task.candidates = {task.candidates[chosen]};
      bind(task);
    }
    tasks_ = std::move(tasks);
    tuned_keys_.insert(key_);
    far_runs_ = 0;
    borrow_choices();
  }

  std::size_t choose(const Task& task, KernelChoices& choices, const std::function<Memory()>& trial_memory) {
    const std::string problem = problem_of(program_, task);
    if (device_->seed) return hash_text(problem, *device_->seed) % task.candidates.size();
    std::string& choice = choices[choice_key(problem)];
    const auto stored = std::ranges::find(task.candidates, choice, &Candidate::name);
    if (stored != task.candidates.end()) return stored - task.candidates.begin();
    const std::size_t fastest =
        find_fastest(task, problem, trial_memory(), device_->machine, stream_.get(), device_->tunes);
    choice = task.candidates[fastest].name;
    return fastest;
  }

  /// Packs the weights and loads the kernels that were chosen for other sizes, so that no run waits for that.
  void prepare_other_choices() {
    const std::size_t most = std::ranges::max(timed_, {}, &std::vector<TimedChoice>::size).size();
    for (std::size_t turn = 1; turn < most; ++turn) {
      for (std::size_t step = 0; step < timed_.size(); ++step) {
        if (turn < timed_[step].size()) wanted_[step] = timed_[step][turn].candidate;
      }
      for (const Task& task : wanted_tasks()) load_kernel(bind(task));
    }
    borrow_choices();
  }

  void borrow_choices() {
    distance_ = 1;
    for (std::size_t step = 0; step < timed_.size(); ++step) {
      if (timed_[step].empty()) continue;
      const std::int64_t size = problem_size(program_.steps[step]);
      const TimedChoice& nearest = nearest_choice(timed_[step], size);
      wanted_[step] = nearest.candidate;
      distance_ = std::max(distance_, size_ratio(nearest.size, size));
    }
  }

  [[nodiscard]] std::vector<Task> wanted_tasks() const {
    std::vector<Task> tasks = plan_tasks(program_, device_->machine, wanted_);
    for (Task& task : tasks) {
      std::swap(task.candidates[0], task.candidates[most_alike(task.candidates, wanted_[task.steps[0]])]);
      task.candidates.resize(1);
    }
    return tasks;
  }

  void plan() {
    std::vector<Task> tasks = wanted_tasks();
    place_buffers(tasks);
    tasks_ = std::move(tasks);
  }

  Launch bind(const Task& task) {
    Memory memory = memory_with(tables_);
    memory.known = &known_tables_[{task.steps.front(), task.steps.back()}];
    return task.candidates[0].bind(memory);
  }

  void point_at(std::span<void* const> io) {
    if (tasks_.empty()) plan();
    std::ranges::transform(io, addresses_.begin(), [](void* address) { return static_cast<std::byte*>(address); });
  }

  std::vector<Launch> bind_all(std::span<void* const> io) {
    point_at(io);
    std::vector<Launch> launches;
    launches.reserve(tasks_.size());
    for (const Task& task : tasks_) launches.push_back(bind(task));
    return launches;
  }

  /// The device works on each kernel while the host prepares the next.
  void launch_one_by_one(std::span<void* const> io, cudaStream_t stream) {
    point_at(io);
    for (const Task& task : tasks_) enqueue(std::array{bind(task)}, device_->machine, stream);
  }

  std::shared_ptr<Device> device_;
  const Program& program_;
  Stream stream_ = make_stream();
  std::uint64_t key_ = 0;
  std::vector<Task> tasks_;  ///< Each has only its chosen candidate. Empty until the present sizes need a plan.
  Predecessors predecessors_;

  std::vector<std::vector<TimedChoice>> timed_;  ///< By the first step of a task.
  std::vector<std::string_view> wanted_;         ///< Likewise: the nearest of those.
  double distance_ = 1;                          ///< The largest ratio of a task's size to the one it borrows from.
  int streak_ = 0;                               ///< Runs since the sizes changed.
  int far_runs_ = 0;
  std::set<std::uint64_t> tuned_keys_;

  std::shared_ptr<void> arena_;
  std::int64_t arena_bytes_ = 0;
  std::set<std::shared_ptr<void>> kept_arenas_;  ///< The caller's graphs work in them.
  bool captured_ = false;
  std::vector<std::byte*> addresses_;        ///< By buffer.
  std::shared_ptr<std::int64_t> bad_index_;  ///< 0, which is in every range, until a kernel meets one that is not.
  Tables tables_;
  std::map<std::pair<int, int>, KnownTables> known_tables_;  ///< By a task's first and last step.
  RecentRuns recent_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(std::shared_ptr<Device> device, const Program& program,
                                            KernelChoices& choices) {
  const DeviceScope scope(device->ordinal);
  return std::make_unique<CudaExecutable>(std::move(device), program, choices);
}

}  // namespace octile::cuda
