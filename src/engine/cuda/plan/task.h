#pragma once

// Turns a Program into kernel launches. Nothing in this folder needs CUDA, so it is tested on any machine.

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "engine/cuda/arguments.h"
#include "engine/program.h"

namespace octile::cuda {

enum class KernelSet : std::uint8_t { Turing, Ampere, Hopper };

struct Machine {
  KernelSet kernels = KernelSet::Hopper;
  int multiprocessors = 132;
  int shared_bytes_per_block = 227 << 10;
  int largest_cluster = 1;
  int driver = 13000;    ///< The newest CUDA that it supports.
  bool overlaps = true;  ///< The loaded code waits for the kernel before it by itself, as from compute capability 9.
  bool splits_floats = true;  ///< Three TF32 products take less time than one in FP32, as on the data-centre cards.
};

inline int shared_bytes_for(const Machine& machine, int blocks_per_multiprocessor) {
  constexpr int kReserved = 1024;  // For each block, by the system.
  return (machine.shared_bytes_per_block + kReserved) / blocks_per_multiprocessor - kReserved;
}

/// What a CUtensorMap is made from. Axes run from the channels outwards.
struct InputMap {
  std::byte* data = nullptr;
  int element_bytes = 1;
  int rank = 4;
  bool windows = false;  ///< It walks over the pixels of images or volumes. Else it loads boxes of rows.
  std::array<std::uint64_t, 5> lengths{};
  std::array<std::uint64_t, 4> byte_strides{};
  int box_channels = 0;
  int box_pixels = 0;
  /// Along the width, height and depth. The corners are relative to the first and the last pixel.
  std::array<int, 3> lower_corner{}, upper_corner{}, step{1, 1, 1};
};

using Arguments =
    std::variant<WarpgroupConvolution, WarpConvolution, StemConvolution, DepthwiseConvolution, DirectConvolution,
                 ElementwiseArguments, GatherArguments, LineArguments, PoolingArguments, ResampleArguments,
                 NormalizationArguments, ProductArguments, AttentionArguments, RecurrenceArguments, HistogramArguments,
                 MomentsArguments, GroupFactorsArguments, IndexingArguments, PackedArguments, CacheArguments,
                 SamplingArguments, StreamArguments, StreamBundle, ExcitationArguments, BandConvolution, WarpgroupPair,
                 WarpgroupStem, GridSampleArguments, SlidingDepthwise, HalfDepthwise>;

struct Launch {
  Arguments arguments;  ///< Its type names the kernel,
  int variant = 0;      ///< and this the instance.
  Extent blocks{1, 1};
  int threads = kBlockThreads;
  int shared_bytes = 0;
  std::vector<InputMap> input_maps;
  int cluster = 1;  ///< Blocks along x that share their shared memory.
};

using Bytes = std::vector<std::byte>;

/// Tells apart the tables of one task.
struct TableKey {
  std::string purpose;
  std::array<int, 3> form{};
  int layer = 0;

  bool operator==(const TableKey&) const = default;
};
using KnownTables = std::vector<std::pair<TableKey, const void*>>;

/// Device addresses.
struct Memory {
  std::function<std::byte*(int buffer)> buffer;
  /// Constant data. `make` is called only if nothing under `key` is on the device yet.
  std::function<const void*(const std::string& key, const std::function<Bytes()>& make)> table;
  std::int64_t* bad_index = nullptr;  ///< Where kernels leave an index that is out of range.
  KnownTables* known = nullptr;       ///< If set, what binding this task at other sizes has found.
  int layer = 0;                      ///< Of a task that has several, the one whose tables are being found.
};

/// One way to do a task. It costs nothing until it is bound.
struct Candidate {
  std::string name;
  std::function<Launch(const Memory&)> bind;
};

/// The work of one launch.
struct Task {
  std::vector<int> steps;
  std::vector<int> buffers;  ///< Those it reads or writes.
  std::vector<Candidate> candidates;
};

std::optional<std::string> refusal(const Step& step, const Machine& machine);

/// The candidates refer to `program`, which must outlive them. `wanted` may name one for each step that starts a task,
/// and if that one can run, others may be left out.
std::vector<Task> plan_tasks(const Program& program, const Machine& machine,
                             std::span<const std::string_view> wanted = {});

}  // namespace octile::cuda
