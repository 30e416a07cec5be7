// Launches of kernels/indexing.cu.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

/// `axis` is that of the lines, or -1.
IndexingArguments indexing_arguments(const Step& step, int axis, const Memory& memory) {
  IndexingArguments a{.walk = walk_of(axes_of(step, axis)), .bad_index = memory.bad_index};
  for (std::size_t i = 0; i < std::size(a.operands); ++i) {
    const Operand& operand = i == 0 ? step.outputs[0] : step.inputs[std::min(i, step.inputs.size()) - 1];
    a.operands[i] = view_of(operand, memory);
    a.wide[i] = is_wide_integer(operand.type);
  }
  if (axis < 0) return a;
  a.length = static_cast<int>(step.inputs.back().shape[axis]);
  a.input_stride = static_cast<int>(step.inputs.back().strides[axis]);
  a.count = static_cast<int>(step.outputs[0].shape[axis]);
  a.output_stride = static_cast<int>(step.outputs[0].strides[axis]);
  return a;
}

Launch launch_of(IndexingKernel kernel, const IndexingArguments& a, int lanes) {
  return {a, static_cast<int>(kernel), blocks_for(std::int64_t{a.walk.count} * lanes)};
}

Launch bind_integers(const Step& step, const Memory& memory) {
  IndexingArguments a = indexing_arguments(step, -1, memory);
  a.arithmetic = std::get<Integers>(step.operation);
  return launch_of(IndexingKernel::Integers, a, 1);
}

Launch bind_pick(const Step& step, const Memory& memory) {
  const int axis = std::get<Pick>(step.operation).axis;
  IndexingArguments a = indexing_arguments(step, axis, memory);
  Step elements = step;
  elements.inputs[1].strides[axis] = 0;
  a.walk = walk_of(axes_of(elements));
  return launch_of(IndexingKernel::Pick, a, 1);
}

Launch bind_scan(const Step& step, const Memory& memory) {
  return launch_of(IndexingKernel::Scan, indexing_arguments(step, std::get<Scan>(step.operation).axis, memory), 32);
}

Launch bind_ranking(const Step& step, int lanes, const Memory& memory) {
  const auto& ranking = std::get<Ranking>(step.operation);
  IndexingArguments a = indexing_arguments(step, ranking.axis, memory);
  a.ranking = ranking;
  a.lanes = lanes;
  if (lanes < kRankingThreads) return launch_of(IndexingKernel::RankFirst, a, lanes);
  return {a, static_cast<int>(IndexingKernel::RankMany), {1, a.walk.count}, kRankingThreads};
}

}  // namespace

std::optional<std::string> ranking_refusal(const Step& step) {
  if (step.outputs[0].shape[std::get<Ranking>(step.operation).axis] <= kMostRanks) return std::nullopt;
  return formatted("it ranks more than {} values", kMostRanks);
}

Candidates indexing_candidates(const Step& step) {
  const auto only = [&](const char* name, Launch (*bind)(const Step&, const Memory&)) {
    return Candidates{{name, [&step, bind](const Memory& memory) { return bind(step, memory); }}};
  };
  if (std::holds_alternative<Integers>(step.operation)) return only("integers", bind_integers);
  if (std::holds_alternative<Pick>(step.operation)) return only("pick", bind_pick);
  if (std::holds_alternative<Scan>(step.operation)) return only("scan", bind_scan);
  const int axis = std::get<Ranking>(step.operation).axis;
  const bool first_only = step.outputs[0].shape[axis] == 1;
  Candidates candidates;
  for (const int lanes : {1, 32, kRankingThreads}) {
    const bool by_block =
        !first_only || (step.inputs[0].shape[axis] > kRankingThreads && !is_wide_integer(step.inputs[0].type));
    if (lanes < kRankingThreads ? !first_only : !by_block) continue;
    candidates.push_back({formatted("ranking /{}", lanes),
                          [&step, lanes](const Memory& memory) { return bind_ranking(step, lanes, memory); }});
  }
  return candidates;
}

}  // namespace octile::cuda
