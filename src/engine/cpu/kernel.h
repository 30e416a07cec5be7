#pragma once

// A step made ready to run: a number of independent tasks that any thread may take.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "core/tensors.h"
#include "engine/cpu/kernel_set.h"
#include "engine/program.h"

namespace octile::cpu {

/// Floats in each of a workspace's blocks. Two or three of them fit the first-level cache beside their operands.
constexpr std::int64_t kBlockFloats = 2048;

/// One thread's memory.
struct alignas(64) Workspace {
  std::byte* const* buffers = nullptr;  ///< The address of each of the program's buffers.
  std::byte* scratch = nullptr;         ///< As much as the kernel asked for.
  std::int64_t staged = -1;             ///< What the kernel's last task left in `scratch`; -1 before its first.
  std::int64_t bad_index = 0;           ///< One that was out of range, or 0.
  alignas(64) float first[kBlockFloats + kMaxLanes]{};
  float second[kBlockFloats + kMaxLanes]{};
};

struct Kernel {
  std::string name;
  std::int64_t tasks = 1;
  std::int64_t scratch_bytes = 0;
  std::shared_ptr<const Tensor> weights;  ///< Packed, if it has any.
  std::function<void(std::int64_t task, Workspace&)> run;
  /// How often the tasks run, each time after all have ended. A later round's tasks are numbered on from the last's.
  std::int64_t rounds = 1;
};

/// What all of a back end's kernels share. Any thread may use it.
class WeightCache {
 public:
  /// Packed weights, for as long as some kernel uses them. `layout` names all that the packed form depends on, apart
  /// from the weights.
  std::shared_ptr<const Tensor> get(const Convolution& convolution, const std::string& layout,
                                    const std::function<Tensor()>& pack);
  /// `key` names the weights too.
  std::shared_ptr<const Tensor> get(const std::string& key, const std::function<Tensor()>& pack);

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const Tensor>> packed_;
};

/// What the kernels of one step have worked out from its weights, so that those for other sizes need not.
class StepCache {
 public:
  explicit StepCache(WeightCache& shared) : shared_(&shared) {}

  /// The result of `make`, which is called only the first time that `name` is asked for.
  template <typename Make, typename Result = std::invoke_result_t<Make>>
  std::shared_ptr<const Result> keep(std::string_view name, const Make& make) {
    return std::static_pointer_cast<const Result>(find(name, [&] { return std::make_shared<const Result>(make()); }));
  }
  /// As in WeightCache.
  template <typename Pack>
  std::shared_ptr<const Tensor> get(const Convolution& convolution, const std::string& layout, const Pack& pack) {
    return std::static_pointer_cast<const Tensor>(
        find(layout, [&] { return shared_->get(convolution, layout, pack); }));
  }
  [[nodiscard]] WeightCache& shared() const { return *shared_; }

 private:
  std::shared_ptr<const void> find(std::string_view name, const auto& make) {
    const auto known = kept_.find(name);
    return known != kept_.end() ? known->second : kept_.emplace(name, make()).first->second;
  }

  WeightCache* shared_;
  std::map<std::string, std::shared_ptr<const void>, std::less<>> kept_;
};

/// How to run convolutions where there is a choice.
enum class Algorithm : std::uint8_t { Fastest, Direct, Chained, InputChains, Winograd2, Winograd4 };

/// What kernels are made for.
struct Machine {
  KernelSet set;
  Algorithm algorithm = Algorithm::Fastest;
  int threads = 1;
};

Kernel make_kernel(const Convolution& convolution, const Step& step, const Machine& machine, StepCache& cache);
Kernel make_kernel(const Recurrence& recurrence, const Step& step, const Machine& machine, StepCache& cache);
Kernel make_kernel(const PackedProduct& product, const Step& step, const Machine& machine, StepCache& cache);
Kernel make_kernel(const CacheWrite& write, const Step& step, const Machine& machine);
Kernel make_kernel(const CachedAttention& attention, const Step& step, const Machine& machine);
Kernel make_kernel(const Sampling& sampling, const Step& step, const Machine& machine);
Kernel make_kernel(const Pooling& pooling, const Step& step, const Machine& machine);
Kernel make_kernel(const Resample& resample, const Step& step, const Machine& machine);
Kernel make_kernel(const GridSample& sample, const Step& step, const Machine& machine);
Kernel make_kernel(const Elementwise& elementwise, const Step& step, const Machine& machine);
Kernel make_kernel(const Reduction& reduction, const Step& step, const Machine& machine);
Kernel make_kernel(const Softmax& softmax, const Step& step, const Machine& machine);
Kernel make_kernel(const Gather& gather, const Step& step, const Machine& machine);
Kernel make_kernel(const Moments& moments, const Step& step, const Machine& machine);
Kernel make_kernel(const GroupFactors& factors, const Step& step, const Machine& machine);
Kernel make_kernel(const Integers& integers, const Step& step, const Machine& machine);
Kernel make_kernel(const Scan& scan, const Step& step, const Machine& machine);
Kernel make_kernel(const Ranking& ranking, const Step& step, const Machine& machine);
Kernel make_kernel(const Pick& pick, const Step& step, const Machine& machine);

/// `index` from the front. One that is out of range is noted, and stands for the first.
inline std::int64_t checked_index(std::int64_t index, std::int64_t length, Workspace& workspace) {
  if (index >= -length && index < length) return index < 0 ? index + length : index;
  workspace.bad_index = index;
  return 0;
}

/// A kernel that calls `run(item, workspace)` for `items` items of about `elements` elements each, in tasks that are
/// large enough to be worth another thread's while.
template <typename Run>
Kernel kernel_of_items(std::string name, std::int64_t items, std::int64_t elements, Run run) {
  constexpr std::int64_t kTaskElements = 16384;
  const std::int64_t per_task = ceil_div(kTaskElements, elements);
  return {.name = std::move(name),
          .tasks = ceil_div(items, per_task),
          .run = [=, run = std::move(run)](std::int64_t task, Workspace& workspace) {
            const std::int64_t end = std::min(items, (task + 1) * per_task);
            for (std::int64_t item = task * per_task; item < end; ++item) run(item, workspace);
          }};
}

/// Hands out the parts of a kernel's scratch, as offsets in floats. A vector may spill over the end of each.
class ScratchPlan {
 public:
  std::int64_t take(std::int64_t floats) { return std::exchange(end_, end_ + round_up(floats, kMaxLanes) + kMaxLanes); }
  [[nodiscard]] std::int64_t bytes() const { return end_ * kWordBytes; }

 private:
  std::int64_t end_ = 0;
};

/// Where an operand starts and how its elements are stored.
class Place {
 public:
  Place() = default;
  explicit Place(const Operand& operand)
      : buffer_(operand.buffer),
        offset_(operand.offset),
        size_(element_size(operand.type)),
        type_(operand.type),
        grid_(operand.grid) {}

  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const { return elements * size_; }
  [[nodiscard]] std::byte* address(const Workspace& workspace, std::int64_t element) const {
    return workspace.buffers[buffer_] + bytes(offset_ + element);
  }
  [[nodiscard]] Block block(const Workspace& workspace, std::int64_t element, std::int64_t rows,
                            std::int64_t row_stride, std::int64_t columns, std::int64_t column_stride = 1) const {
    return {address(workspace, element), type_, grid_, rows, row_stride, columns, column_stride};
  }

 private:
  int buffer_ = 0;
  std::int64_t offset_ = 0;
  std::int64_t size_ = 0;
  DataType type_ = DataType::Unknown;
  Grid grid_;
};

/// An N x C x H x W operand.
struct Image : Place {
  explicit Image(const Operand& operand);

  [[nodiscard]] std::int64_t pixel(std::int64_t image, std::int64_t y, std::int64_t x) const {
    return image * image_stride + y * row_stride + x * pixel_stride;
  }

  std::int64_t images, channels, height, width;
  std::int64_t image_stride, channel_stride, row_stride, pixel_stride;
};

/// Without the slopes of a PRelu.
inline Function function_of(const Activation& activation) {
  return {activation.kind, activation.alpha, activation.beta};
}

/// Copies between blocks of one shape, at most kBlockFloats elements, converting unless their encodings are the same.
void copy_block(const VectorKernels& vectors, const Block& from, const Block& to, Workspace& workspace);

/// Rows of floats in working memory, `pitch` apart, in the shape of `like`.
inline Block floats_like(const Block& like, float* values, std::int64_t pitch) {
  return {reinterpret_cast<std::byte*>(values), DataType::Float32, {}, like.rows, pitch, like.columns};
}

/// The length of the pieces that cut `length` as evenly as possible, in multiples of `unit`, none above about `limit`.
inline std::int64_t piece_length(std::int64_t length, std::int64_t limit, std::int64_t unit = 1) {
  return round_up(ceil_div(length, ceil_div(length, std::max<std::int64_t>(limit, 1))), unit);
}

/// Evenly spaced rows in working memory.
struct StagedRows {
  const std::byte* data = nullptr;
  std::int64_t pitch = 0;  ///< In bytes.
  std::int64_t count = 0;  ///< At most kMostStagedRows.
  std::int64_t words = 0;
};
constexpr std::int64_t kMostStagedRows = 256;

/// For a multiplier of floats, and so many filters of one panel.
void multiply_rows(const Multiplier& multiplier, const StagedRows& rows, const std::byte* panel, std::int64_t filters,
                   float* sums, std::int64_t sums_pitch);

/// Zeroed memory, aligned for any vector. Large blocks ask for huge pages.
Tensor allocate_bytes(std::int64_t bytes);

}  // namespace octile::cpu
