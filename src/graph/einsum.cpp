#include "graph/einsum.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "core/text.h"

namespace octile {
namespace {

constexpr std::string_view kEllipsis = "...";
/// For the axes that an ellipsis stands for. They are counted from the last, as in broadcasting.
constexpr std::string_view kSpareLabels = "9876543210";

bool are_letters(std::string_view labels) {
  return std::ranges::all_of(labels, [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); });
}

/// `term` with its ellipsis, if it has one, as so many axes. Nothing if it is malformed.
std::optional<std::string> spelled_out(std::string term, std::size_t axes) {
  const std::size_t at = term.find(kEllipsis);
  if (at == std::string::npos) return axes == 0 && are_letters(term) ? std::optional(term) : std::nullopt;
  if (!are_letters(term.erase(at, kEllipsis.size())) || axes > kSpareLabels.size()) return std::nullopt;
  return term.insert(at, kSpareLabels.substr(kSpareLabels.size() - axes));
}

/// The ellipsis, then the letters that occur once, sorted.
std::string implied_result(const std::string& operands) {
  std::string letters = operands;
  std::erase_if(letters, [&](char c) { return c == ',' || c == '.' || std::ranges::count(operands, c) > 1; });
  std::ranges::sort(letters);
  return std::string(kEllipsis) + letters;
}

}  // namespace

std::optional<EinsumLabels> einsum_labels(const Graph& graph, const Node& node) {
  if (!node.is("Einsum") || node.inputs.size() != 2) return std::nullopt;
  auto equation = node.attribute<std::string>("equation", "");
  std::erase(equation, ' ');
  const std::size_t arrow = equation.find("->");
  const std::vector<std::string> terms = split(equation.substr(0, arrow), ',');
  if (terms.size() != 2) return std::nullopt;

  std::vector<std::string> operands;
  std::size_t most_axes = 0;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    const TensorSpec* spec = graph.spec(node.inputs[i]);
    const std::size_t letters = terms[i].size() - std::ranges::count(terms[i], '.');
    if (!spec || !spec->has_rank || spec->shape.size() < letters) return std::nullopt;
    const std::optional<std::string> labels = spelled_out(terms[i], spec->shape.size() - letters);
    if (!labels) return std::nullopt;
    operands.push_back(*labels);
    most_axes = std::max(most_axes, spec->shape.size() - letters);
  }
  const std::optional<std::string> result =
      spelled_out(arrow == std::string::npos ? implied_result(equation) : equation.substr(arrow + 2), most_axes);
  if (!result) return std::nullopt;
  return EinsumLabels{operands[0], operands[1], *result};
}

}  // namespace octile
