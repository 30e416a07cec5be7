#include "engine/cpu/cpu_backend.h"

#include <algorithm>
#include <chrono>
#include <set>

#include "core/error.h"
#include "engine/arena.h"
#include "engine/cpu/kernel.h"
#include "engine/cpu/thread_pool.h"
#include "engine/cpu/transformer.h"

namespace octile::cpu {
namespace {

/// What a back end's executables share.
struct Shared {
  explicit Shared(const Machine& target) : machine(target), pool(target.threads) {}

  Machine machine;
  ThreadPool pool;
  WeightCache weights;
};

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const Program& program, std::shared_ptr<Shared> shared)
      : program_(program),
        shared_(std::move(shared)),
        caches_(program.steps.size(), StepCache(shared_->weights)),
        kernels_(program.steps.size()),
        threads_(shared_->pool.threads()),
        addresses_(program.buffers.size()) {
    resize(0);
  }

  void resize(std::uint64_t /*key*/) override {
    std::int64_t scratch_bytes = 0;
    for (std::size_t i = 0; const Step& step : program_.steps) {
      kernels_[i] =
          std::visit([&](const auto& operation) { return kernel_for(operation, step, caches_[i]); }, step.operation);
      scratch_bytes = std::max(scratch_bytes, kernels_[i++].scratch_bytes);
    }
    scratch_bytes = round_up(scratch_bytes + kMaxVectorBytes, kArenaAlignment);
    const ArenaPlan plan = plan_arena(program_);
    if (const std::int64_t bytes = plan.bytes + scratch_bytes * std::ssize(threads_); bytes > arena_bytes_) {
      const std::int64_t capacity = std::exchange(arena_bytes_, 0) > 0 ? with_room_to_grow(bytes) : bytes;
      arena_ = {};
      arena_ = allocate_bytes(capacity);
      arena_bytes_ = capacity;
    }
    auto* const arena = static_cast<std::byte*>(arena_.data());
    for (std::size_t i = 0; const Buffer& buffer : program_.buffers) {
      const void* const address = plan.offsets[i] >= 0 ? arena + plan.offsets[i] : buffer.value.data();
      addresses_[i++] = static_cast<std::byte*>(const_cast<void*>(address));
    }
    for (std::size_t i = 0; i < threads_.size(); ++i) {
      threads_[i].workspace.buffers = addresses_.data();
      threads_[i].workspace.scratch = arena + plan.bytes + i * scratch_bytes;
    }
  }

  void run(std::span<void* const> io, void* /*stream*/) override {
    bind(io);
    for (const Kernel& kernel : kernels_) launch(kernel);
  }

  std::optional<std::int64_t> take_bad_index() override {
    std::optional<std::int64_t> found;
    for (Thread& thread : threads_) {
      if (const std::int64_t index = std::exchange(thread.workspace.bad_index, 0); index != 0) found = index;
    }
    return found;
  }

  [[nodiscard]] std::vector<KernelInfo> kernels() const override {
    std::vector<KernelInfo> infos;
    infos.reserve(kernels_.size());
    for (const Kernel& kernel : kernels_)
      infos.push_back({formatted("{} {}", shared_->machine.set.name, kernel.name), {static_cast<int>(infos.size())}});
    return infos;
  }

  /// Times whole runs, so that each kernel finds the caches as it would in one.
  std::vector<double> profile(std::span<void* const> io) override {
    constexpr int kFewestRuns = 2;
    constexpr int kMostRuns = 9;
    bind(io);
    std::vector<std::vector<double>> times(kernels_.size());
    const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    for (int run = 0; run < kFewestRuns || (run < kMostRuns && std::chrono::steady_clock::now() < end); ++run) {
      for (std::size_t i = 0; i < kernels_.size(); ++i) {
        const auto start = std::chrono::steady_clock::now();
        launch(kernels_[i]);
        times[i].push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
      }
    }
    std::vector<double> medians;
    for (auto& runs : times) {
      std::ranges::sort(runs);
      medians.push_back(runs[(runs.size() - 1) / 2]);
    }
    return medians;
  }

  [[nodiscard]] std::int64_t working_bytes() const override { return arena_bytes_; }

  [[nodiscard]] std::int64_t memory_bytes() const override {
    std::size_t bytes = arena_bytes_ + threads_.size() * sizeof(Thread);
    for (const Buffer& buffer : program_.buffers) bytes += buffer.kind == Buffer::Kind::Constant ? buffer.bytes : 0;
    std::set<const Tensor*> counted;
    for (const Kernel& kernel : kernels_) {
      if (kernel.weights && counted.insert(kernel.weights.get()).second) bytes += kernel.weights->byte_size();
    }
    return static_cast<std::int64_t>(bytes);
  }

 private:
  struct Thread {
    std::uint64_t launch = 0;  ///< The last one it took part in.
    Workspace workspace;
  };

  template <typename Kind>
  Kernel kernel_for(const Kind& operation, const Step& step, StepCache& cache) const {
    if constexpr (requires { make_kernel(operation, step, shared_->machine, cache); }) {
      return make_kernel(operation, step, shared_->machine, cache);
    } else {
      return make_kernel(operation, step, shared_->machine);
    }
  }

  void bind(std::span<void* const> io) {
    for (std::size_t i = 0; i < io.size(); ++i) addresses_[i] = static_cast<std::byte*>(io[i]);
  }

  void launch(const Kernel& kernel) {
    for (std::int64_t round = 0; round < kernel.rounds; ++round) launch_round(kernel, round * kernel.tasks);
  }

  void launch_round(const Kernel& kernel, std::int64_t first) {
    shared_->pool.run(kernel.tasks,
                      [&kernel, first, threads = threads_.data(), launch = ++launches_](std::int64_t task, int index) {
                        Thread& thread = threads[index];
                        if (std::exchange(thread.launch, launch) != launch) thread.workspace.staged = -1;
                        kernel.run(first + task, thread.workspace);
                      });
  }

  const Program& program_;
  std::shared_ptr<Shared> shared_;
  std::vector<StepCache> caches_;
  std::vector<Kernel> kernels_;
  std::vector<Thread> threads_;
  Tensor arena_;
  std::int64_t arena_bytes_ = 0;
  std::vector<std::byte*> addresses_;
  std::uint64_t launches_ = 0;
};

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(const Machine& machine) : shared_(std::make_shared<Shared>(machine)) {}

  [[nodiscard]] std::string description() const override {
    const Machine& machine = shared_->machine;
    return formatted("cpu ({}, {} thread{})", machine.set.name, machine.threads, machine.threads == 1 ? "" : "s");
  }

  [[nodiscard]] std::optional<std::string> refusal(const Step& step) const override {
    const auto* convolution = std::get_if<Convolution>(&step.operation);
    if (convolution && step.inputs[0].type == DataType::Float16) return "the CPU does not multiply in FP16";
    if (convolution && convolution->planes) return "the CPU convolves only images";
    if (convolution && convolution->gate) return "the CPU's convolutions have no gates";
    if (std::holds_alternative<Reduction>(step.operation) && step.inputs.size() > 1)
      return "the CPU reduces only one input";
    return std::nullopt;
  }

  [[nodiscard]] bool multiplies(DataType levels) const override { return levels == DataType::Int16; }

  /// Kernels are chosen by counting their work, so there are no choices to store.
  std::unique_ptr<Executable> compile(const Program& program, KernelChoices& /*choices*/) override {
    return std::make_unique<CpuExecutable>(program, shared_);
  }

 private:
  std::shared_ptr<Shared> shared_;
};

Algorithm algorithm_named(const std::string& suffix) {
  if (suffix.empty()) return Algorithm::Fastest;
  if (suffix == ":direct") return Algorithm::Direct;
  if (suffix == ":chains") return Algorithm::Chained;
  if (suffix == ":inputs") return Algorithm::InputChains;
  if (suffix == ":winograd2") return Algorithm::Winograd2;
  if (suffix == ":winograd4") return Algorithm::Winograd4;
  fail_input("The CPU has no algorithm '{}'. Use direct, chains, inputs, winograd2 or winograd4, or leave it out.",
             suffix.substr(1));
}

}  // namespace

std::vector<std::string> available_kernel_sets() {
  std::vector<std::string> names;
  for (const KernelSet& set : kernel_sets()) {
    if (set.available()) names.emplace_back(set.name);
  }
  return names;
}

std::unique_ptr<Backend> make_backend(const std::string& kernels, int threads) {
  const std::string name = kernels.substr(0, kernels.find(':'));
  const Algorithm algorithm = algorithm_named(kernels.substr(name.size()));
  for (const KernelSet& set : kernel_sets()) {
    if ((name == "auto" || name == set.name) && set.available()) return make_backend({set, algorithm, threads});
  }
  std::string names = "auto";
  for (const std::string& available : available_kernel_sets()) names += ", " + available;
  fail_input("This CPU cannot run the kernels '{}'. Choose one of: {}.", name, names);
}

std::unique_ptr<Backend> make_backend(const Machine& machine) { return std::make_unique<CpuBackend>(machine); }

}  // namespace octile::cpu
