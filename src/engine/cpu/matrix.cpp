// A pointwise convolution of signed inputs by input_chains.h. A task is a block of rows by some panels of filters;
// neighbouring tasks share the block's chains.

#include <algorithm>

#include "engine/cpu/chains.h"
#include "engine/cpu/convolution.h"
#include "engine/cpu/epilogue.h"
#include "engine/cpu/input_chains.h"

namespace octile::cpu {
namespace {

constexpr std::int64_t kPanel = InputChains::kPanel;
constexpr std::int64_t kPanelSumsBytes = InputChains::kMostRows * kPanel * kWordBytes;
constexpr std::int64_t kChainsBytes = 256 << 10;  ///< Stays in the second-level cache.
constexpr std::int64_t kLeastSharedRows = 24;     ///< Fewer would wait for their weights.

struct Matrix {
  explicit Matrix(const Layer& layer)
      : rows(element_count(layer.step.outputs[0].shape) / layer.step.outputs[0].shape[1]),
        depth(layer.step.inputs[0].shape[1]),
        filters(layer.step.outputs[0].shape[1]) {
    const std::int64_t fitting = kChainsBytes / (ceil_div(depth, kWordBytes) * kLinkBytes);
    const int threads = useful_threads(layer);
    blocks = ceil_div(rows, std::clamp<std::int64_t>(fitting, 8, InputChains::kMostRows));
    if (rows >= threads * kLeastSharedRows) blocks = round_up(blocks, threads);
  }

  std::int64_t rows, depth, filters;
  std::int64_t blocks = 1;
};

bool is_signed_matrix(const Layer& layer) {
  const Operand& input = layer.step.inputs[0];
  return input.type == DataType::Int8 && input.grid.zero_point == 0 && layer.convolution.groups == 1 &&
         !is_narrow(layer.step) && is_matrix_product(layer);
}

}  // namespace

std::optional<double> matrix_cycles(const Layer& layer) {
  if (layer.machine.set.chains == nullptr || !is_signed_matrix(layer)) return std::nullopt;
  constexpr double kWordCycles = 18;  // To sort it into a chain.
  constexpr double kSliceCycles = 5;  // For each vector of sums.
  const Matrix matrix(layer);
  const auto words = static_cast<double>(ceil_div(matrix.depth, kWordBytes));
  const auto vectors = static_cast<double>(matrix.rows * ceil_div(matrix.filters, kChainLanes));
  const auto sorters = static_cast<double>(ceil_div(useful_threads(layer), matrix.blocks));
  return overlapped_cycles(vectors * (words * chain_cycles(3) / 3 + kSliceCycles),
                           static_cast<double>(matrix.filters * matrix.depth)) +
         kWordCycles * words * static_cast<double>(matrix.rows) * sorters;
}

Kernel matrix_kernel(const Layer& layer) {
  const Matrix matrix(layer);
  const InputChains chains(layer.machine.set.chains, matrix.depth);
  const std::shared_ptr<const Tensor> weights = layer.cache.get(layer.convolution, "shifted panels", [&] {
    return chains.pack_weights(layer.convolution.weights, ceil_div(matrix.filters, kPanel), std::identity{});
  });
  const std::int64_t task_filters = filters_per_task(matrix.filters, kPanel, matrix.blocks, useful_threads(layer));
  const std::int64_t tasks_per_block = ceil_div(matrix.filters, task_filters);
  const auto run = [=, input = Place(layer.step.inputs[0]), pitch = pixel_pitch(layer.step.inputs[0]),
                    epilogue = Epilogue(layer, false)](std::int64_t task, Workspace& workspace) {
    const std::int64_t block = task / tasks_per_block;
    const std::int64_t first = block * matrix.rows / matrix.blocks;
    const std::int64_t rows = (block + 1) * matrix.rows / matrix.blocks - first;
    auto* const sums = reinterpret_cast<std::int32_t*>(workspace.scratch);
    if (std::exchange(workspace.staged, block) != block) {
      chains.make(input.block(workspace, first * pitch, rows, pitch, matrix.depth),
                  workspace.scratch + kPanelSumsBytes);
    }
    const std::int64_t begin = task % tasks_per_block * task_filters;
    for (std::int64_t filter = begin; filter < std::min(matrix.filters, begin + task_filters); filter += kPanel) {
      const auto filters = static_cast<int>(std::min(kPanel, matrix.filters - filter));
      const Sums result{sums, kPanel, first, rows, filter, filters};
      chains.multiply(workspace.scratch + kPanelSumsBytes, *weights, filter / kPanel, filters, sums, kPanel,
                      epilogue.destination(result, workspace));
      epilogue.finish(result, workspace);
    }
  };
  return {"input chains", matrix.blocks * tasks_per_block,
          kPanelSumsBytes + chains.bytes(ceil_div(matrix.rows, matrix.blocks)), weights, run};
}

}  // namespace octile::cpu
