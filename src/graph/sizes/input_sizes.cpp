#include <algorithm>

#include "graph/generalize.h"

namespace octile {
namespace {

/// Networks halve an image five to seven times. Beyond this a model is not asking for a multiple of anything.
constexpr std::int64_t kLargestMultiple = 4096;

}  // namespace

InputSizes::InputSizes(const std::vector<TensorSpec>& inputs, const std::map<std::string, Shape>& sample) {
  std::map<std::pair<std::string, std::int64_t>, Size> named;
  for (const TensorSpec& input : inputs) {
    const auto given = sample.find(input.name);
    if (given == sample.end() || input.type == DataType::Unknown) continue;
    Sizes& shape = shapes_[input.name] = sizes_of(given->second);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const std::int64_t length = shape[axis].sample();
      if (length < 2 || (axis < input.shape.size() && input.shape[axis] >= 0)) continue;
      // A shared name only saves finding out that they must be equal. Shapes in which they differ compile anew.
      const std::pair key(axis < input.dim_names.size() ? input.dim_names[axis] : "", length);
      if (key.first.empty() || !named.contains(key)) named[key] = add_variable({input.name, axis}, length);
      shape[axis] = named[key];
    }
  }
  start_afresh();
}

bool InputSizes::vary() const {
  return std::ranges::any_of(shapes_, [](const auto& entry) { return !is_fixed(entry.second); });
}

std::optional<std::vector<std::int64_t>> InputSizes::bind(const std::map<std::string, Shape>& shapes) const {
  for (const auto& [input, shape] : shapes_) {
    if (shapes.at(input).size() != shape.size()) return std::nullopt;
  }
  std::vector<std::int64_t> variables;
  variables.reserve(sources_.size());
  for (const Source& source : sources_) variables.push_back(shapes.at(source.input)[source.axis] / source.divisor);
  const auto gives = [&](const Size& size, std::int64_t length) { return size.at(variables) == length; };
  for (const auto& [input, shape] : shapes_) {
    if (!std::ranges::equal(shape, shapes.at(input), gives)) return std::nullopt;
  }
  return assumptions_->hold(variables) ? std::optional(variables) : std::nullopt;
}

std::vector<std::int64_t> InputSizes::sample() const {
  std::vector<std::int64_t> variables(sources_.size());
  std::ranges::transform(sources_, variables.begin(), [](const Source& source) { return source.variable.sample(); });
  return variables;
}

InputSizes InputSizes::at_sample() const {
  InputSizes fixed;
  for (const auto& [input, shape] : shapes_) fixed.shapes_[input] = sizes_of(sample_shape(shape));
  return fixed;
}

void InputSizes::fix(const MustBeFixed& demand) {
  std::set<int> variables;
  for (const Size& size : demand.sizes) variables.merge(size.variables());
  for (int variable = 0; variable < std::ssize(sources_); ++variable) {
    if (variables.empty() || variables.contains(variable)) replace(variable, sources_[variable].variable.sample());
  }
  start_afresh();
}

void InputSizes::equate(const Size& a, const Size& b) {
  const Size difference = a - b;
  // One may follow from the others, as the length of a mask does from those of a cache and of the new tokens.
  std::optional<std::pair<int, Size>> solution;
  for (const int variable : difference.variables()) {
    for (const int sign : {1, -1}) {
      const Size rest = sources_[variable].variable - sign * difference;
      if (!rest.variables().contains(variable) && (!solution || rest.typical() >= solution->second.typical()))
        solution = {variable, rest};
    }
  }
  if (solution) {
    replace(solution->first, solution->second);
    return start_afresh();
  }
  // Otherwise they may be equal where a division comes out as in the sample, as when a U-Net halves and doubles.
  const auto quotient = difference.uneven_quotient();
  const auto is_coarse = [&](int variable) {
    return quotient->second.sample() > kLargestMultiple / sources_[variable].divisor;
  };
  if (!quotient || !quotient->second.is_fixed() || std::ranges::any_of(quotient->first.variables(), is_coarse))
    return fix({{difference}});
  const std::int64_t divisor = quotient->second.sample();
  for (const int variable : quotient->first.variables()) {
    Source source = sources_[variable];
    const std::int64_t length = source.variable.sample();
    source.divisor *= divisor;
    replace(variable, add_variable(source, length / divisor) * divisor + length % divisor);
  }
  start_afresh();
}

Size InputSizes::add_variable(Source source, std::int64_t sample) {
  source.variable = Size::variable(static_cast<int>(sources_.size()), sample, assumptions_);
  return sources_.emplace_back(std::move(source)).variable;
}

void InputSizes::replace(int variable, const Size& replacement) {
  for (auto& [input, shape] : shapes_) {
    for (Size& size : shape) size = size.with(variable, replacement);
  }
}

void InputSizes::start_afresh() {
  *assumptions_ = {};
  for (const auto& [input, shape] : shapes_) {
    for (const Size& size : shape) assumptions_->assume_not_negative(size - 2);
  }
}

}  // namespace octile
