// Launches of the kernels for any element-wise step: kernels/strided.cu and kernels/chain.cu.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

using Axis = StridedAxis;

/// Below this a step takes as long as its launch, and timing another kernel for it would only slow the first run.
constexpr std::int64_t kLeastElementsForRows = 1 << 18;

ElementwiseArguments operands_and_links(const Step& step, bool as_chain, const Memory& memory) {
  const auto& elementwise = std::get<Elementwise>(step.operation);
  ElementwiseArguments a{.operands = {view_of(step.outputs[0], memory)},
                         .integer_bytes = integer_bytes(step.inputs[0]),
                         .links = {{elementwise.op, false, function_of(elementwise.activation)}},
                         .link_count = as_chain ? 1 : 0};
  for (std::size_t i = 0; i < kMaxInputs; ++i)
    a.operands[1 + i] = view_of(step.inputs[std::min(i, step.inputs.size() - 1)], memory);
  for (const Elementwise::Link& link : elementwise.chain)
    a.links[a.link_count++] = {link.op, link.product, function_of(link.activation)};
  return a;
}

/// The first of `axes` that is an input's innermost one, although that input also varies along the output's.
std::ptrdiff_t turned_axis(const std::vector<Axis>& axes) {
  const auto is_turned = [&](const Axis& axis) {
    for (int input = 1; input <= kMaxInputs; ++input) {
      if (axis.strides[input] == 1 && axes[0].strides[input] > 1) return true;
    }
    return false;
  };
  return std::ranges::find_if(axes, is_turned) - axes.begin();
}

Launch bind_tiles(const Step& step, const Memory& memory) {
  ElementwiseArguments a = operands_and_links(step, true, memory);
  std::vector<Axis> axes = axes_of(step);
  const auto turned = axes.begin() + turned_axis(axes);
  std::rotate(axes.begin() + 1, turned, turned + 1);
  a.run_axis_length = static_cast<int>(axes[0].length);
  a.row_axis_length = static_cast<int>(axes[1].length);
  std::ranges::copy(axes[0].strides, a.run_strides);
  std::ranges::copy(axes[1].strides, a.row_strides);
  for (Axis& axis : std::span(axes).first(2)) {
    axis.length = ceil_div(axis.length, kChainTile);
    for (std::int64_t& stride : axis.strides) stride *= kChainTile;
  }
  a.walk = walk_of(axes);
  return {a, kChainTile, {1, a.walk.count}};
}

/// The first axis outside enough elements for the threads of a warp to be neighbours; 0 if none can hold runs.
int outer_run_axis(const std::vector<Axis>& axes) {
  std::int64_t inside = 1;
  for (int axis = 0; axis < std::ssize(axes); inside *= axes[axis++].length) {
    if (inside >= 16 && axes[axis].length >= kRun) return axis;
  }
  return 0;
}

/// `rows` is 0 for the kernel that takes no chain. Runs that cannot move whole are better laid `across`.
Launch bind_elementwise(const Step& step, bool across, int rows, const Memory& memory) {
  ElementwiseArguments a = operands_and_links(step, rows > 0, memory);
  std::vector<Axis> axes = axes_of(step);
  // Runs follow the output's innermost axis, unless it is too short to fill them.
  a.run_axis = axes.size() > 1 && axes[0].length < kRun / 2 && axes[1].length >= kRun ? 1 : 0;
  if (across) a.run_axis = outer_run_axis(axes);
  Axis& run_axis = axes[a.run_axis];
  a.run_axis_length = static_cast<int>(run_axis.length);
  std::ranges::copy(run_axis.strides, a.run_strides);
  run_axis.length = ceil_div(run_axis.length, kRun);
  for (std::int64_t& stride : run_axis.strides) stride *= kRun;
  // In a transposition, neighbouring threads follow the input instead, so that both sides move whole sectors.
  const auto along_input = std::ranges::find(axes, 1, [](const Axis& axis) { return axis.strides[1]; });
  if (along_input != axes.end() && along_input - axes.begin() > a.run_axis) {
    std::rotate(axes.begin(), along_input, along_input + 1);
    ++a.run_axis;
  }
  if (rows > 1 && a.run_axis + 1 < std::ssize(axes)) {
    Axis& row_axis = axes[a.run_axis + 1];
    a.row_axis_length = static_cast<int>(row_axis.length);
    row_axis.length = a.row_step = static_cast<int>(ceil_div(row_axis.length, rows));
    for (int i = 0; i <= kMaxInputs; ++i) a.row_strides[i] = static_cast<int>(row_axis.strides[i] * a.row_step);
  }
  a.walk = walk_of(axes);
  return {a, rows, blocks_for(a.walk.count)};
}

}  // namespace

bool turns_an_input(const Step& step) {
  const std::vector<Axis> axes = axes_of(step);
  return integer_bytes(step.inputs[0]) == 0 && turned_axis(axes) < std::ssize(axes);
}

Candidates elementwise_candidates(const Step& step) {
  Candidates candidates = stream_candidates({&step, 1});
  const bool streams = !candidates.empty();
  const auto add = [&](std::string name, bool across, int rows) {
    candidates.push_back(
        {std::move(name), [=, &step](const Memory& memory) { return bind_elementwise(step, across, rows, memory); }});
  };
  const bool chained = !std::get<Elementwise>(step.operation).chain.empty();
  add("elementwise", false, chained ? 1 : 0);
  if (streams) return candidates;
  const std::vector<Axis> axes = axes_of(step);
  if (outer_run_axis(axes) > 0) add("elementwise across", true, chained ? 1 : 0);
  const bool is_large = element_count(step.outputs[0].shape) >= kLeastElementsForRows;
  if (chained || (is_large && integer_bytes(step.inputs[0]) == 0 && axes.size() > 1))
    add(formatted("elementwise *{}", kChainRows), false, kChainRows);
  if (turns_an_input(step))
    candidates.push_back({"elementwise tiles", [&step](const Memory& memory) { return bind_tiles(step, memory); }});
  return candidates;
}

}  // namespace octile::cuda
