#include "engine/cuda/plan/problem.h"

#include <algorithm>
#include <bit>
#include <charconv>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

/// Rounds to three significant bits.
std::int64_t bucket(std::int64_t size) {
  return round_up(
      size, std::int64_t{1} << std::max(0, static_cast<int>(std::bit_width(static_cast<std::uint64_t>(size))) - 3));
}

std::string describe_window(const Window& window, bool whole_image, const auto& size) {
  const auto side = [&](int axis) {
    return whole_image ? size(window.kernel[axis]) : std::to_string(window.kernel[axis]);
  };
  return formatted(" k{}x{} s{}x{} d{}x{}", side(0), side(1), window.stride[0], window.stride[1], window.dilation[0],
                   window.dilation[1]);
}

/// `size` spells a number that may vary with the model's inputs.
std::string describe_step(const Step& step, const auto& size) {
  std::string text;
  for (const auto* operands : {&step.inputs, &step.outputs}) {
    for (const Operand& operand : *operands) text += type_name(operand.type) + " ";
  }
  if (!step.gains.empty()) text += "gains ";
  const Shape& output = step.outputs[0].shape;
  const std::string first = size(problem_size(step));
  if (const auto* convolution = std::get_if<Convolution>(&step.operation)) {
    const bool pointwise = convolution->window.kernel[0] * convolution->window.kernel[1] == 1;
    text += formatted("conv {}>{} g{} a{} pixels {} width {}", step.inputs[0].shape[1], output[1], convolution->groups,
                      static_cast<int>(convolution->activation.kind), first, size(pointwise ? 0 : bucket(output[3])));
    if (convolution->gate) text += " gated";
    if (convolution->planes) text += formatted(" planes {}", convolution->planes->kernel);
    return text + describe_window(convolution->window, false, size) + (pads_with_zero_point(step) ? " shifted" : "");
  }
  if (std::holds_alternative<Recurrence>(step.operation))
    return text + formatted("recurrence {}>{} batch {}", step.inputs[0].shape[2], output[2], first);
  if (std::holds_alternative<Normalization>(step.operation))
    return text + formatted("normalization {} rows {}", output[1], first);
  text += formatted("step {} {}>{}", step.operation.index(), first, size(bucket(element_count(output))));
  if (const auto* pooling = std::get_if<Pooling>(&step.operation)) {
    return text + describe_window(pooling->window, output[2] * output[3] == 1, size) +
           (pooling->kind == Pooling::Kind::Max ? "" : " mean");
  }
  if (const auto* attention = std::get_if<Attention>(&step.operation); attention && attention->diagonal)
    return text + " causal";
  if (std::holds_alternative<Elementwise>(step.operation)) {
    const int run = longest_stream_run(step);
    return text + (turns_an_input(step) ? " turned" : "") + (run == 0 ? "" : formatted(" stream {}", run));
  }
  if (std::holds_alternative<MatrixProduct>(step.operation))
    return text + " depth " + size(bucket(step.inputs[0].shape[3]));
  if (const auto* reduction = std::get_if<Reduction>(&step.operation))
    return text + (step.inputs[0].strides[reduction->axis] == 1 ? "" : " across");
  const auto* softmax = std::get_if<Softmax>(&step.operation);
  return softmax == nullptr ? text : text + " along " + size(bucket(output[softmax->axis]));
}

std::string describe_task(const Program& program, const Task& task, const auto& size) {
  std::string text;
  for (const int step : task.steps) text += (text.empty() ? "" : ", ") + describe_step(program.steps[step], size);
  return text;
}

/// The number that `key` has for the first # of `kind`, if it has one for each and is otherwise the same.
std::optional<std::int64_t> first_size(std::string_view key, std::string_view kind) {
  std::optional<std::int64_t> first;
  for (const char wanted : kind) {
    std::int64_t number = 0;
    const std::size_t length = wanted == '#'
                                   ? std::from_chars(key.data(), key.data() + key.size(), number).ptr - key.data()
                                   : static_cast<std::size_t>(key.starts_with(wanted));
    if (length == 0) return std::nullopt;
    if (wanted == '#' && !first) first = number;
    key.remove_prefix(length);
  }
  return key.empty() && first > 0 ? first : std::nullopt;
}

}  // namespace

std::string problem_of(const Program& program, const Task& task) {
  return describe_task(program, task, [](std::int64_t size) { return std::to_string(size); });
}

std::string kind_of(const Program& program, const Task& task) {
  return describe_task(program, task, [](std::int64_t /*size*/) { return std::string("#"); });
}

std::int64_t problem_size(const Step& step) {
  const Shape& output = step.outputs[0].shape;
  if (std::holds_alternative<Convolution>(step.operation)) return bucket(output[0] * output[2] * output[3]);
  if (std::holds_alternative<Recurrence>(step.operation)) return bucket(output[1]);
  return bucket(std::holds_alternative<Normalization>(step.operation) ? output[0]
                                                                      : element_count(step.inputs[0].shape));
}

std::vector<TimedChoice> choices_of_kind(const KernelChoices& choices, const std::string& kind) {
  const std::string start = kind.substr(0, kind.find('#'));
  std::vector<TimedChoice> found;
  for (auto entry = choices.lower_bound(start); entry != choices.end() && entry->first.starts_with(start); ++entry) {
    if (const std::optional<std::int64_t> size = first_size(entry->first, kind))
      found.push_back({*size, entry->second});
  }
  return found;
}

double size_ratio(std::int64_t a, std::int64_t b) {
  return static_cast<double>(std::max(a, b)) / static_cast<double>(std::min(a, b));
}

const TimedChoice& nearest_choice(const std::vector<TimedChoice>& choices, std::int64_t size) {
  return *std::ranges::min_element(choices, {},
                                   [&](const TimedChoice& choice) { return size_ratio(choice.size, size); });
}

std::size_t most_alike(const std::vector<Candidate>& candidates, std::string_view name) {
  std::size_t best = 0;
  std::ptrdiff_t longest = 1;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    if (candidates[i].name == name) return i;
    const std::ptrdiff_t shared = std::ranges::mismatch(name, candidates[i].name).in1 - name.begin();
    if (shared >= longest) std::tie(best, longest) = std::pair(i, shared);
  }
  return best;
}

}  // namespace octile::cuda
