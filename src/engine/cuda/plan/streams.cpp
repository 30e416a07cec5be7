// Which element-wise steps kernels/streams.cu can do, and its launches.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

using Axis = StridedAxis;
using Arguments = StreamArguments;
using enum Elementwise::Op;

/// The part that each of a step's operands plays.
struct Roles {
  Arguments arguments;
  /// For each of the kernel's operands, its position in `StridedAxis::strides`; -1 if the step has none such.
  std::array<int, Arguments::kOperands> places{0, 1, -1, -1, -1, -1, -1, -1};
  bool ends_in_factor = false;  ///< The last input is one number that multiplies all the rest.
};

const Operand& operand_at(const Step& step, int place) { return place == 0 ? step.outputs[0] : step.inputs[place - 1]; }

/// Nothing unless the step has the kernel's form when a thread's rows lie along `row_axis`.
std::optional<Roles> find_roles(const Step& step, const std::vector<Axis>& axes, int row_axis) {
  const auto& elementwise = std::get<Elementwise>(step.operation);
  std::vector<Elementwise::Link> links = elementwise.chain;
  links.insert(links.begin(), {elementwise.op, elementwise.activation});
  const auto is_fixed = [&](int place) { return axes[row_axis].strides[place] == 0 && axes[0].strides[place] <= 1; };
  Roles roles{{.row_axis = row_axis, .copies = is_plain_copy(step)}};
  auto& [a, places, ends_in_factor] = roles;
  const Elementwise::Link& last = links.back();
  const auto is_one_number = [&](const Axis& axis) { return axis.strides[step.inputs.size()] == 0; };
  ends_in_factor = links.size() > 1 && last.op == Mul && !last.product &&
                   last.activation.kind == Activation::Kind::None && std::ranges::all_of(axes, is_one_number);
  if (ends_in_factor) links.pop_back();
  const bool swaps = (links[0].op == Add || links[0].op == Mul) && is_fixed(1);
  if (swaps) places[Arguments::kInputs] = 2;
  for (int next = 2; const auto& [op, activation, product] : links) {
    if (a.op != Copy || (op != Copy && op != Add && op != Sub && op != Mul) || (product && op != Add))
      return std::nullopt;
    const int place = swaps && next == 2 ? 1 : next;
    if (op != Copy) next += product ? 2 : 1;
    // The kernel multiplies the terms out, which could overflow with those of a Float32 mask.
    const bool takes_term = a.terms < Arguments::kMostTerms && a.first.kind == Activation::Kind::None &&
                            (op == Add || a.terms == 0 || step.outputs[0].type != DataType::Float32);
    if (op == Copy) {
      a.first = function_of(activation);
    } else if (op != Sub && !product && takes_term && is_fixed(place)) {
      places[Arguments::kFirstTerm + a.terms] = place;
      a.multiplies[a.terms++] = op == Mul;
      a.first = function_of(activation);
    } else {
      a.op = op;
      a.second = function_of(activation);
      places[Arguments::kOthers] = product && is_fixed(place) ? place + 1 : place;
      if (product) places[Arguments::kGains] = is_fixed(place) ? place : place + 1;
      if (product && !is_fixed(places[Arguments::kGains])) return std::nullopt;
    }
  }
  return roles;
}

/// Whether the output and the streams consist of whole, aligned runs of this length.
bool has_runs(const Step& step, const std::vector<Axis>& axes, const Roles& roles, int run) {
  return axes[0].length % run == 0 &&
         std::ranges::all_of(std::span(roles.places).first(Arguments::kGains), [&](int place) {
           if (place < 0) return true;
           const Operand& operand = operand_at(step, place);
           const auto is_aligned = [&](const Axis& axis) { return axis.strides[place] % run == 0; };
           return (place == 0 || run * element_size(operand.type) <= kStreamPiece) && integer_bytes(operand) == 0 &&
                  axes[0].strides[place] == 1 && operand.offset % run == 0 &&
                  std::all_of(axes.begin() + 1, axes.end(), is_aligned);
         });
}

Launch bind(const Step& step, const Roles& roles, int run, int rows, const Memory& memory) {
  Arguments a = roles.arguments;
  const Operand& output = step.outputs[0];
  a.raw = a.copies && same_format(output, step.inputs[0]) && run * element_size(output.type) == kStreamPiece;
  if (roles.ends_in_factor) a.last_factor = view_of(step.inputs.back(), memory);
  std::vector<Axis> axes = axes_of(step);
  axes[0].length /= run;
  a.row_axis_length = static_cast<int>(axes[a.row_axis].length);
  const std::int64_t row_step = axes[a.row_axis].length = ceil_div(a.row_axis_length, rows);
  a.count = 1;
  for (const Axis& axis : axes) {
    a.lengths[a.rank++] = divisor(axis.length);
    a.count *= static_cast<int>(axis.length);
  }
  for (int operand = 0; operand < Arguments::kOperands; ++operand) {
    const int place = roles.places[operand];
    if (place < 0) continue;
    a.operands[operand] = view_of(operand_at(step, place), memory);
    a.run_strides[operand] = static_cast<int>(axes[0].strides[place]);
    for (int axis = 0; axis < a.rank; ++axis)
      a.strides[axis][operand] = static_cast<int>(axes[axis].strides[place] * (axis == 0 ? run : 1));
    if (operand < Arguments::kGains)
      a.row_strides[operand] = static_cast<int>(a.strides[a.row_axis][operand] * row_step);
  }
  return {a, run, blocks_for(a.count), kBlockThreads, rows * (a.op == Copy ? 1 : 2) * kBlockThreads * kStreamPiece};
}

struct Streaming {
  Roles roles;
  std::vector<int> runs;  ///< The lengths worth timing, the longest first. None if the kernel cannot do the step.
};

Streaming streaming_of(const Step& step) {
  if (integer_bytes(step.inputs[0]) != 0) return {};
  const std::vector<Axis> axes = axes_of(step);
  for (int turn = 1; turn <= std::ssize(axes); ++turn) {
    const std::optional<Roles> roles = find_roles(step, axes, turn % static_cast<int>(axes.size()));
    if (!roles) continue;
    std::vector<int> runs;
    for (const int run : {16, 8, 4}) {
      if ((run > 4 || runs.empty()) && has_runs(step, axes, *roles, run)) runs.push_back(run);
    }
    if (!runs.empty()) return {*roles, runs};
  }
  return {};
}

Launch bind_bundle(std::span<const Step> steps, const std::vector<Roles>& roles, int run, int rows,
                   const Memory& memory) {
  if (steps.size() == 1) return bind(steps[0], roles[0], run, rows, memory);
  Launch all{StreamBundle{}, run, {1, 0}};
  auto& bundle = std::get<StreamBundle>(all.arguments);
  for (const Step& step : steps) {
    const Launch one = bind(step, roles[bundle.count], run, rows, memory);
    bundle.streams[bundle.count] = std::get<Arguments>(one.arguments);
    bundle.first_blocks[bundle.count++] = all.blocks.x;
    all.blocks.x += one.blocks.x;
    all.shared_bytes = std::max(all.shared_bytes, one.shared_bytes);
  }
  return all;
}

bool reads_result_of(const Step& reader, const Step& writer) {
  return std::ranges::count(reader.inputs, writer.outputs[0].buffer, &Operand::buffer) > 0;
}

bool is_dense(const Operand& x) {
  std::int64_t last = 0;
  for (std::size_t axis = 0; axis < x.shape.size(); ++axis) last += (x.shape[axis] - 1) * x.strides[axis];
  return last + 1 == element_count(x.shape) && distinct_elements(x) == last + 1;
}

/// Whether `step` does nothing but round all of `result` to 8 bits, at the same offsets of another buffer.
bool rounds_in_place(const Step& step, const Operand& result) {
  const Operand& input = step.inputs[0];
  const Operand& levels = step.outputs[0];
  if (!is_plain_copy(step) || !is_float(result.type) || !has_levels(levels.type) || levels.offset % kStreamPiece != 0)
    return false;
  const bool reshapes = input.buffer == result.buffer && input.offset == result.offset && is_dense(input) &&
                        is_dense(result) && element_count(input.shape) == element_count(result.shape);
  const auto keeps_stride = [](const Axis& axis) { return axis.strides[0] == axis.strides[1]; };
  return (reshapes || is_same_view(input, result)) && std::ranges::all_of(merged_axes(step), keeps_stride);
}

}  // namespace

int longest_stream_run(const Step& step) {
  const std::vector<int> runs = streaming_of(step).runs;
  return runs.empty() ? 0 : runs[0];
}

int count_bundled_streams(std::span<const Step> steps) {
  int count = 0;
  std::vector<int> runs;  // Of the first, once a second could join it.
  for (const Step& step : steps.first(std::min<std::size_t>(steps.size(), StreamBundle::kMost))) {
    const auto is_tied = [&](const Step& other) {
      return reads_result_of(step, other) || reads_result_of(other, step);
    };
    if (!std::holds_alternative<Elementwise>(step.operation) || std::ranges::any_of(steps.first(count), is_tied)) break;
    if (count == 1) runs = streaming_of(steps[0]).runs;
    if (count > 0 && (runs.empty() || streaming_of(step).runs != runs)) break;
    ++count;
  }
  return count;
}

Candidates rounding_stream_candidates(std::span<const Step> steps) {
  const Operand& levels = steps[1].outputs[0];
  if (!std::holds_alternative<Elementwise>(steps[0].operation) || is_plain_copy(steps[0]) ||
      !rounds_in_place(steps[1], steps[0].outputs[0]))
    return {};
  Candidates candidates = stream_candidates(steps.first(1));
  for (Candidate& candidate : candidates) {
    candidate.bind = [&levels, alone = std::move(candidate.bind)](const Memory& memory) {
      Launch launch = alone(memory);
      std::get<StreamArguments>(launch.arguments).levels = view_of(levels, memory);
      return launch;
    };
  }
  return candidates;
}

Candidates stream_candidates(std::span<const Step> steps) {
  constexpr std::int64_t kLeastThreads = 1 << 14;  // With fewer, more rows to each would only take longer.
  Streaming streaming;
  std::vector<Roles> roles;
  std::int64_t elements = 0;
  for (const Step& step : steps) {
    streaming = streaming_of(step);
    roles.push_back(streaming.roles);
    elements += element_count(step.outputs[0].shape);
  }
  Candidates candidates;
  for (const int run : streaming.runs) {
    for (const int rows : {1, 2, 4, 8}) {
      if (rows > 1 && elements < kLeastThreads * run * rows) break;
      candidates.push_back({formatted("stream {} *{}", run, rows),
                            [=](const Memory& memory) { return bind_bundle(steps, roles, run, rows, memory); }});
    }
  }
  return candidates;
}

}  // namespace octile::cuda
