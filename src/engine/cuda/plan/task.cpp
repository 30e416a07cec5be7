#include "engine/cuda/plan/task.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <numeric>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"

namespace octile::cuda {
namespace {

/// Kernels index with 32 bits, and tiles reach a little past the end.
constexpr std::int64_t kMaxElements = std::numeric_limits<int>::max() - (1 << 20);
constexpr int kMostJoined = 4;

template <typename Visit>
void for_each_operand(const Step& step, const Visit& visit) {
  std::ranges::for_each(step.inputs, visit);
  std::ranges::for_each(step.outputs, visit);
}

void append(Candidates& all, Candidates more) { std::ranges::move(more, std::back_inserter(all)); }

Candidates convolution_candidates(const Step& step, const Machine& machine, bool backwards, std::string_view wanted) {
  if (is_narrow(step)) {
    Candidates stems = stem_candidates({.convolution = &step}, machine);
    return stems.empty() ? direct_candidates(step) : stems;
  }
  if (std::optional<Candidate> named = named_warpgroup_candidate(step, machine, backwards, wanted))
    return {*std::move(named)};
  if (std::get<Convolution>(step.operation).planes || step.inputs[0].type == DataType::Float8E4M3)
    return warpgroup_candidates(step, machine, backwards);
  Candidates candidates = depthwise_candidates(step, backwards);
  if (std::ranges::count(candidates, wanted, &Candidate::name) > 0) return candidates;
  Candidates warps = warp_candidates(step, machine);
  if (std::ranges::count(warps, wanted, &Candidate::name) > 0) return warps;
  Candidates bands = band_candidates(step, machine);
  if (std::ranges::count(bands, wanted, &Candidate::name) > 0) return bands;
  append(candidates, warpgroup_candidates(step, machine, backwards));
  append(candidates, std::move(bands));
  append(candidates, std::move(warps));
  if (std::get<Convolution>(step.operation).weights.shape()[1] <= 4) append(candidates, direct_candidates(step));
  return candidates;
}

Candidates candidates_of(const Step& step, const Machine& machine, bool backwards, std::string_view wanted) {
  const Operation& operation = step.operation;
  if (std::holds_alternative<Convolution>(operation)) return convolution_candidates(step, machine, backwards, wanted);
  if (std::holds_alternative<Pooling>(operation)) return pooling_candidates(step);
  if (std::holds_alternative<Elementwise>(operation)) return elementwise_candidates(step);
  if (std::holds_alternative<Resample>(operation)) return resample_candidates(step, step.outputs[0]);
  if (std::holds_alternative<GridSample>(operation)) return grid_sample_candidates(step);
  if (std::holds_alternative<Gather>(operation)) return gather_candidates(step);
  if (std::holds_alternative<Normalization>(operation)) return normalization_candidates(step, machine);
  if (std::holds_alternative<MatrixProduct>(operation)) return product_candidates(step, machine);
  if (std::holds_alternative<Attention>(operation)) return attention_candidates(step, machine, wanted);
  if (std::holds_alternative<Recurrence>(operation)) return recurrence_candidates(step, machine);
  if (std::holds_alternative<Moments>(operation)) return moments_candidates(step);
  if (std::holds_alternative<GroupFactors>(operation)) return group_factors_candidates(step);
  if (std::holds_alternative<PackedProduct>(operation)) return packed_candidates(step, machine);
  if (std::holds_alternative<CacheWrite>(operation)) return cache_write_candidates(step);
  if (std::holds_alternative<CachedAttention>(operation)) return cached_attention_candidates(step, nullptr, machine);
  if (std::holds_alternative<Sampling>(operation)) return sampling_candidates(step);
  const bool is_line = std::holds_alternative<Reduction>(operation) || std::holds_alternative<Softmax>(operation);
  return is_line ? line_candidates(step) : indexing_candidates(step);
}

/// By buffer: whether it is scratch that only one writer and one reader touch, so that fusing them removes it.
std::vector<bool> find_private_buffers(const Program& program) {
  std::vector<int> uses(program.buffers.size());
  for (const Step& step : program.steps)
    for_each_operand(step, [&](const Operand& operand) { ++uses[operand.buffer]; });
  std::vector<bool> is_private(uses.size());
  for (std::size_t i = 0; i < uses.size(); ++i)
    is_private[i] = uses[i] == 2 && program.buffers[i].kind == Buffer::Kind::Scratch;
  return is_private;
}

/// The stem that starts at step `first`; it has no convolution if there is none.
Stem find_stem(const std::vector<Step>& steps, std::size_t first, const std::vector<bool>& is_private) {
  const auto is_narrow_convolution = [&](std::size_t at) {
    return at < steps.size() && std::holds_alternative<Convolution>(steps[at].operation) && is_narrow(steps[at]);
  };
  const auto feeds_only_next = [&](std::size_t at) {
    return at + 1 < steps.size() && is_private[steps[at].outputs[0].buffer];
  };
  Stem stem;
  if (is_narrow_convolution(first + 1) && feeds_only_next(first) &&
      is_stem_conversion(steps[first], steps[first + 1])) {
    stem.conversion = &steps[first++];
  }
  if (!is_narrow_convolution(first)) return {};
  stem.convolution = &steps[first];
  if (!feeds_only_next(first) || !is_stem_pooling(steps[first + 1], steps[first])) return stem;
  stem.pooling = &steps[++first];
  if (first + 1 < steps.size() && is_stem_rounding(steps[first + 1], steps[first])) stem.rounding = &steps[first + 1];
  return stem;
}

/// For one kernel that does all of `steps`; none if there is none. Only the next of them reads what each writes.
Candidates joint_candidates(std::span<const Step> steps, const Machine& machine) {
  if (steps.size() > 2) return excitation_candidates(steps, machine);
  if (attends_to_own_write(steps[0], steps[1])) return cached_attention_candidates(steps[1], steps.data(), machine);
  return puts_resampled_in_planes(steps[0], steps[1]) ? resample_candidates(steps[0], steps[1].outputs[0])
                                                      : Candidates{};
}

struct Fusion {
  int steps = 1;
  Candidates candidates;  ///< None if the step has a kernel to itself.
};

Fusion fusion_at(const std::vector<Step>& steps, int first, const std::vector<bool>& is_private, const Machine& machine,
                 bool backwards) {
  if (const Stem stem = find_stem(steps, first, is_private); stem.convolution != nullptr) {
    const auto absent = std::ranges::count(std::array{stem.conversion, stem.pooling, stem.rounding}, nullptr);
    if (Candidates found = stem_candidates(stem, machine); !found.empty())
      return {4 - static_cast<int>(absent), std::move(found)};
  }
  const std::span rest = std::span(steps).subspan(first);
  const auto feeds_one = [&](int at) -> bool { return is_private[rest[at].outputs[0].buffer]; };
  for (int count = 2; count <= std::min<int>(kMostJoined, std::ssize(rest)) && feeds_one(count - 2); ++count) {
    if (Candidates found = joint_candidates(rest.first(count), machine); !found.empty())
      return {count, std::move(found)};
  }
  if (rest.size() < 2) return {};
  if (Candidates found = pair_candidates({rest.data(), &rest[1], !feeds_one(0), backwards}, machine); !found.empty())
    return {2, std::move(found)};
  if (Candidates found = rounding_stream_candidates(rest.first(2)); !found.empty() && !feeds_one(0))
    return {2, std::move(found)};
  const int streams = count_bundled_streams(rest);
  return streams > 1 ? Fusion{streams, stream_candidates(rest.first(streams))} : Fusion{};
}

/// Lists the task's buffers, without those that only pass from one of its steps to the next.
void complete(Task& task, const Program& program, const std::vector<bool>& is_private) {
  std::vector<int> fused_away;
  for (const int index : task.steps) {
    const Step& step = program.steps[index];
    for_each_operand(step, [&](const Operand& operand) { task.buffers.push_back(operand.buffer); });
    // A stem writes its pooled result, and may then round it too.
    const bool stays = index > task.steps.front() && std::holds_alternative<Pooling>(step.operation);
    const int result = step.outputs[0].buffer;
    if (index != task.steps.back() && !stays && is_private[result] &&
        std::ranges::count(program.steps[index + 1].inputs, result, &Operand::buffer) > 0)
      fused_away.push_back(result);
  }
  for (const int buffer : fused_away) std::erase(task.buffers, buffer);
}

/// Only a product reads FP8. Such a product writes it, and so do the kernels that end in `store_run`.
bool misplaces_float8(const Step& step) {
  const auto is_float8 = [](const Operand& operand) { return operand.type == DataType::Float8E4M3; };
  const bool multiplies = std::holds_alternative<Convolution>(step.operation) && is_float8(step.inputs[0]);
  if (std::ranges::count_if(step.inputs, is_float8) > static_cast<int>(multiplies)) return true;
  return std::ranges::any_of(step.outputs, is_float8) && !multiplies &&
         !std::holds_alternative<Elementwise>(step.operation) &&
         !std::holds_alternative<Normalization>(step.operation) && !std::holds_alternative<Attention>(step.operation);
}

void require_indexable(const Program& program) {
  for (const Step& step : program.steps) {
    for_each_operand(step, [&](const Operand& operand) {
      if (program.buffers[operand.buffer].bytes / element_size(operand.type) <= kMaxElements) return;
      fail_input("Cannot run '{}' on the GPU: '{}' takes over 2^31 elements. Use a smaller batch.", step.name,
                 operand.tensor);
    });
  }
}

}  // namespace

std::optional<std::string> refusal(const Step& step, const Machine& machine) {
  bool too_large = false;
  for_each_operand(step, [&](const Operand& operand) { too_large |= element_count(operand.shape) > kMaxElements; });
  if (too_large) return "a tensor has over 2^31 elements";
  if (misplaces_float8(step)) return "its kernel has no FP8 operands";
  if (std::holds_alternative<Convolution>(step.operation)) return planes_refusal(step, machine);
  if (std::holds_alternative<Ranking>(step.operation)) return ranking_refusal(step);
  if (std::holds_alternative<PackedProduct>(step.operation)) return packed_refusal(step);
  return std::holds_alternative<Recurrence>(step.operation) ? recurrence_refusal(step, machine)
                                                            : transformer_refusal(step, machine);
}

std::vector<Task> plan_tasks(const Program& program, const Machine& machine, std::span<const std::string_view> wanted) {
  require_indexable(program);
  const std::vector<bool> is_private = find_private_buffers(program);
  std::vector<Task> tasks;
  for (int first = 0; first < std::ssize(program.steps); first = tasks.back().steps.back() + 1) {
    const bool backwards = tasks.size() % 2 == 1;
    auto [count, candidates] = fusion_at(program.steps, first, is_private, machine, backwards);
    if (candidates.empty())
      candidates = candidates_of(program.steps[first], machine, backwards, wanted.empty() ? "" : wanted[first]);
    Task task{.steps = std::vector<int>(count), .candidates = std::move(candidates)};
    std::iota(task.steps.begin(), task.steps.end(), first);
    complete(task, program, is_private);
    tasks.push_back(std::move(task));
  }
  return tasks;
}

}  // namespace octile::cuda
