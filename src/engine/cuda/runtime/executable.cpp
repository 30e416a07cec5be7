#include "engine/cuda/runtime/executable.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <numeric>

#include "core/error.h"
#include "core/hash.h"
#include "engine/arena.h"
#include "engine/cuda/plan/in_place.h"
#include "engine/cuda/runtime/launcher.h"
#include "engine/cuda/runtime/tuner.h"

namespace octile::cuda {
namespace {

/// A graph has its inputs' and outputs' addresses built in, and callers usually rotate among a few.
constexpr std::size_t kKeptGraphs = 16;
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

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(std::shared_ptr<Device> device, Program program, KernelChoices& choices)
      : device_(std::move(device)), program_(std::move(program)), tasks_(plan_tasks(program_, device_->machine)) {
    const NvtxRange range("octile: tune");
    place_buffers();
    if (std::ranges::any_of(program_.steps, [](const Step& step) { return index_range(step).has_value(); }))
      bad_index_ = allocate_mailbox();
    for (Task& task : tasks_) {
      Tables tried;  // Keeps the winner's weights from being packed twice.
      task.candidates = {task.candidates[choose(task, choices, tried)]};
      launches_.push_back(task.candidates[0].bind(memory_with(tables_)));
    }
    stand_ins_.clear();
    if (bad_index_) *bad_index_ = 0;  // Tuning reads arbitrary indices.
  }

  void run(std::span<void* const> io, void* stream) override {
    const DeviceScope scope(device_->ordinal);
    const NvtxRange range("octile: run");
    auto* const queue = static_cast<cudaStream_t>(stream);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(queue, &capture), "reading the state of the stream");
    if (capture == cudaStreamCaptureStatusNone) {
      check(cudaGraphLaunch(graph_for(io), queue), "starting the model");
    } else {
      bind_to(io);
      enqueue(launches_, device_->machine, queue);
    }
  }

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
    bind_to(io);
    std::vector<double> milliseconds;
    milliseconds.reserve(launches_.size());
    for (const Launch& launch : launches_) {
      const NvtxRange range(program_.steps[tasks_[milliseconds.size()].steps.front()].name.c_str());
      milliseconds.push_back(time_launches(std::vector(kProfileChain, launch), device_->machine, stream_.get(), 3));
    }
    const double factor = time_launches(launches_, device_->machine, stream_.get(), 5) /
                          std::reduce(milliseconds.begin(), milliseconds.end());
    for (double& share : milliseconds) share *= factor;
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

  /// Until the first run, the caller's buffers have the arena's address, which is good enough for binding.
  void place_buffers() {
    std::vector<std::vector<int>> touched;
    touched.reserve(tasks_.size());
    for (const Task& task : tasks_) touched.push_back(task.buffers);
    const ArenaPlan plan = plan_arena(program_.buffers, touched);
    arena_bytes_ = plan.bytes;
    arena_ = allocate_on_device(plan.bytes);
    for (const Buffer& buffer : program_.buffers) {
      const std::int64_t offset = std::max<std::int64_t>(plan.offsets[addresses_.size()], 0);
      addresses_.push_back(buffer.kind == Buffer::Kind::Constant ? upload_constant(buffer.value)
                                                                 : static_cast<std::byte*>(arena_.get()) + offset);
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
  void lend_buffers(const Task& task) {
    for (const int buffer : task.buffers) {
      if (!is_callers(program_.buffers[buffer]) || stand_ins_.contains(buffer)) continue;
      stand_ins_[buffer] = allocate_on_device(program_.buffers[buffer].bytes + kBufferSlack);
      addresses_[buffer] = static_cast<std::byte*>(stand_ins_[buffer].get());
    }
  }

  std::size_t choose(const Task& task, KernelChoices& choices, Tables& tried) {
    if (task.candidates.size() == 1) return 0;
    if (device_->seed) return hash_text(task.problem, *device_->seed) % task.candidates.size();
    std::string& choice = choices[formatted("{} {}: {}", device_->name, device_->kernel_set, task.problem)];
    const auto stored = std::ranges::find(task.candidates, choice, &Candidate::name);
    if (stored != task.candidates.end()) return stored - task.candidates.begin();
    lend_buffers(task);
    const std::size_t fastest = find_fastest(task, memory_with(tried), device_->machine, stream_.get(), device_->tunes);
    choice = task.candidates[fastest].name;
    return fastest;
  }

  void bind_to(std::span<void* const> io) {
    std::ranges::transform(io, addresses_.begin(), [](void* address) { return static_cast<std::byte*>(address); });
    for (std::size_t index = 0; index < tasks_.size(); ++index) {
      if (std::ranges::min(tasks_[index].buffers) < std::ssize(io)) {
        launches_[index] = tasks_[index].candidates[0].bind(memory_with(tables_));
      }
    }
  }

  cudaGraphExec_t graph_for(std::span<void* const> io) {
    const auto found =
        std::ranges::find_if(graphs_, [&](const auto& entry) { return std::ranges::equal(entry.first, io); });
    if (found != graphs_.end()) {
      graphs_.splice(graphs_.begin(), graphs_, found);
    } else {
      bind_to(io);
      graphs_.emplace_front(std::vector(io.begin(), io.end()),
                            record_launches(launches_, device_->machine, stream_.get()));
      if (graphs_.size() > kKeptGraphs) graphs_.pop_back();
    }
    return graphs_.front().second.get();
  }

  std::shared_ptr<Device> device_;
  Program program_;
  std::vector<Task> tasks_;  ///< Once compiled, each has only its chosen candidate.
  Stream stream_ = make_stream();
  std::shared_ptr<void> arena_;
  std::int64_t arena_bytes_ = 0;
  std::vector<std::byte*> addresses_;  ///< By buffer.
  std::map<int, std::shared_ptr<void>> stand_ins_;
  std::shared_ptr<std::int64_t> bad_index_;  ///< 0, which is in every range, until a kernel meets one that is not.
  Tables tables_;
  std::vector<Launch> launches_;
  std::list<std::pair<std::vector<void*>, Graph>> graphs_;  ///< The most recently used first.
};

}  // namespace

std::unique_ptr<Executable> make_executable(std::shared_ptr<Device> device, const Program& program,
                                            KernelChoices& choices) {
  const DeviceScope scope(device->ordinal);
  return std::make_unique<CudaExecutable>(std::move(device), with_residuals_in_place(program), choices);
}

}  // namespace octile::cuda
