#include "analysis/boxes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>

#include "core/metrics.h"
#include "core/tensors.h"

namespace octile {
namespace {

/// Any rounding moves a score that lies at the threshold across it, so only boxes this far above it must match.
constexpr float kSureMargin = 0.1F;
constexpr float kSameObject = 0.5F;  // Intersection over union.
constexpr float kSlack = 0.02F;

/// One row for each candidate box.
struct BoxRows {
  std::vector<float> values;
  std::int64_t width = 1;

  [[nodiscard]] std::int64_t size() const { return std::ssize(values) / width; }
  [[nodiscard]] std::span<const float> at(std::int64_t row) const {
    return std::span(values).subspan(row * width, width);
  }
  template <typename Predicate>
  [[nodiscard]] bool all(const Predicate& holds) const {
    for (std::int64_t row = 0; row < size(); ++row) {
      if (!holds(at(row))) return false;
    }
    return true;
  }
};

/// Where a row holds what. It is worked out on the float model's outputs, and then applied to both.
struct Form {
  std::vector<int> outputs;  ///< Their rows are joined in this order, so that the four coordinates come first.
  bool transposed = false;   ///< The one output has a column for each candidate.
  bool centred = false;      ///< The coordinates are a centre and a size, and not two corners.
  int objectness = -1;       ///< A column that multiplies the scores.
  int first_score = 4;
  int label = -1;  ///< If set, there is one score, and this column gives its class.
};

struct Box {
  std::array<float, 4> corners{};
  float score = 0;
  std::int64_t label = 0;
};

BoxRows joined_rows(const std::vector<Tensor>& outputs, const Form& form) {
  Tensor first = outputs[form.outputs[0]];
  const Shape shape = first.shape();
  if (shape.size() < 2 || first.size() == 0) return {};
  if (form.transposed) first = transposed(first.reshaped({first.size() / shape.back(), shape.back()}), {1, 0});
  const std::int64_t count = first.size() / first.shape().back();
  std::vector<BoxRows> parts;
  for (const int output : form.outputs) {
    const Tensor& tensor = parts.empty() ? first : outputs[output];
    parts.push_back({to_floats(tensor), tensor.size() / count});
  }
  BoxRows rows;
  for (std::int64_t row = 0; row < count; ++row) {
    for (const BoxRows& part : parts) std::ranges::copy(part.at(row), std::back_inserter(rows.values));
  }
  rows.width = std::ssize(rows.values) / count;
  return rows;
}

bool are_scores(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return value >= -kSlack && value <= 1 + kSlack; });
}

/// Boxes in one output, and scores and perhaps labels in others, as SSD and torchvision give them.
std::optional<Form> find_separate_form(const std::vector<Tensor>& outputs) {
  const auto boxes = std::ranges::find_if(outputs, [](const Tensor& tensor) {
    return is_float(tensor.type()) && tensor.shape().size() >= 2 && tensor.shape().back() == 4;
  });
  if (boxes == outputs.end()) return std::nullopt;
  Form form{.outputs = {static_cast<int>(boxes - outputs.begin())}};
  const std::int64_t count = boxes->size() / 4;
  if (count == 0) return form;
  int scores = -1;
  int labels = -1;
  for (int output = 0; output < std::ssize(outputs); ++output) {
    const Tensor& tensor = outputs[output];
    if (output == form.outputs[0] || tensor.size() == 0 || tensor.size() % count != 0) continue;
    const bool by_rows = tensor.size() == count || tensor.size() / tensor.shape().back() == count;
    if (scores < 0 && by_rows && is_float(tensor.type()) && are_scores(to_floats(tensor))) {
      scores = output;
    } else if (labels < 0 && tensor.size() == count) {
      labels = output;
    }
  }
  if (scores < 0) return std::nullopt;
  form.outputs.push_back(scores);
  if (labels >= 0 && outputs[scores].size() == count) {
    form.outputs.push_back(labels);
    form.label = 5;
  }
  const BoxRows rows = joined_rows(outputs, form);
  // Scores that add up to 1 come from a Softmax, whose first class is the background.
  const auto adds_up = [](auto row) { return std::abs(std::reduce(row.begin() + 4, row.end()) - 1) < kSlack; };
  if (form.label < 0 && rows.width > 5 && rows.all(adds_up)) form.first_score = 5;
  form.centred = !rows.all([](auto row) { return row[2] >= row[0] - kSlack && row[3] >= row[1] - kSlack; });
  return form;
}

/// Everything in the first output, as the YOLO family gives it.
std::optional<Form> find_joint_form(const std::vector<Tensor>& outputs) {
  const Shape& shape = outputs.front().shape();
  if (shape.size() < 2 || shape.size() > 3) return std::nullopt;
  Form form{.outputs = {0}};
  if (outputs.front().size() == 0) return form;
  const auto is_final = [](auto row) { return row[5] == std::round(row[5]) && are_scores(row.subspan(4, 1)); };
  if (shape.back() == 6 && joined_rows(outputs, form).all(is_final)) {
    form.label = 5;
    return form;
  }
  form.centred = true;
  form.transposed = shape[shape.size() - 2] < shape.back();
  const BoxRows rows = joined_rows(outputs, form);
  if (rows.width < 5 || !rows.all([](auto row) { return are_scores(row.subspan(4)); })) return std::nullopt;
  if (!form.transposed && rows.width > 5) {
    form.objectness = 4;
    form.first_score = 5;
  }
  return form;
}

std::vector<Box> decode(const std::vector<Tensor>& outputs, const Form& form, float threshold) {
  const BoxRows rows = joined_rows(outputs, form);
  std::vector<Box> boxes;
  for (std::int64_t number = 0; number < rows.size(); ++number) {
    const std::span<const float> row = rows.at(number);
    const auto scores = form.label < 0 ? row.subspan(form.first_score) : row.subspan(form.first_score, 1);
    const std::int64_t best = top_class(scores);
    const float score = best < 0 ? 0 : scores[best] * (form.objectness < 0 ? 1 : row[form.objectness]);
    if (!(score >= threshold)) continue;
    Box& box = boxes.emplace_back(std::array{row[0], row[1], row[2], row[3]}, score,
                                  form.label < 0 ? best : std::llround(row[form.label]));
    if (form.centred)
      box.corners = {row[0] - row[2] / 2, row[1] - row[3] / 2, row[0] + row[2] / 2, row[1] + row[3] / 2};
  }
  std::ranges::stable_sort(boxes, std::greater{}, &Box::score);
  return boxes;
}

bool shows_same_object(const Box& first, const Box& second) {
  const std::array<float, 4>& a = first.corners;
  const std::array<float, 4>& b = second.corners;
  const float shared = std::max(std::min(a[2], b[2]) - std::max(a[0], b[0]), 0.0F) *
                       std::max(std::min(a[3], b[3]) - std::max(a[1], b[1]), 0.0F);
  const float both = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared;
  return first.label == second.label && shared >= kSameObject * both;
}

void match(const std::vector<Box>& wanted, const std::vector<Box>& found, float sure, BoxMatches& matches) {
  std::vector<Box> kept;
  for (const Box& box : wanted) {
    const auto is_same = [&](const Box& other) { return shows_same_object(box, other); };
    if (std::ranges::any_of(kept, is_same)) continue;
    kept.push_back(box);
    const auto twin = std::ranges::find_if(found, is_same);
    const auto best = std::ranges::find_if(wanted, is_same);  // It may have been suppressed itself.
    if (twin != found.end() && best != wanted.end())
      matches.merge({.pairs = 1, .score_noise = std::pow(twin->score - best->score, 2)});
    if (box.score >= sure) matches.merge({.boxes = 1, .unmatched = twin == found.end() ? 1 : 0});
  }
}

}  // namespace

void BoxMatches::merge(const BoxMatches& other) {
  boxes += other.boxes;
  unmatched += other.unmatched;
  pairs += other.pairs;
  score_noise += other.score_noise;
}

std::optional<BoxMatches> match_boxes(const std::vector<Tensor>& reference, const std::vector<Tensor>& actual,
                                      float threshold) {
  const auto form_of = [](const std::vector<Tensor>& outputs) {
    const std::optional<Form> separate = find_separate_form(outputs);
    return separate ? separate : find_joint_form(outputs);
  };
  std::optional<Form> form = form_of(reference);
  // An image in which the float model finds nothing does not show the form.
  if (form && reference[form->outputs[0]].size() == 0) form = form_of(actual);
  if (!form) return std::nullopt;
  const std::vector<Box> before = decode(reference, *form, threshold);
  const std::vector<Box> after = decode(actual, *form, threshold);
  BoxMatches matches;
  match(before, after, threshold + kSureMargin, matches);
  match(after, before, threshold + kSureMargin, matches);
  return matches;
}

}  // namespace octile
