// The choice of each sequence's next token.

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "engine/cpu/kernel.h"

namespace octile::cpu {
namespace {

/// No chance of a Draw lifts a token that is further below the best, in units of the temperature.
constexpr float kHopeless = 26;

struct Contender {
  float score = 0;  ///< (logit - the largest) / temperature.
  std::int32_t token = 0;
};

/// Moves those to the front that reach `least`.
std::span<Contender> reaching(std::span<Contender> all, float least) {
  return {all.begin(), std::ranges::partition(all, [=](const Contender& one) { return one.score >= least; }).begin()};
}

/// The lowest score among the fewest that have this share of the probability. Few usually do, so few are sorted.
float nucleus_edge(std::span<Contender> all, float share) {
  double missing = 0;
  for (const Contender& one : all) missing += share * std::exp(one.score);
  for (std::size_t done = 0, end = 0; done < all.size(); ++done) {
    if (done == end) {
      end = std::min(all.size(), 8 * end + 64);
      std::ranges::partial_sort(all.subspan(done), all.begin() + static_cast<std::ptrdiff_t>(end), std::greater{},
                                &Contender::score);
    }
    missing -= std::exp(all[done].score);
    if (missing <= 0) return all[done].score;
  }
  return -kHopeless;
}

std::int32_t draw_from(std::span<Contender> all, const Draw& draw, std::int32_t position) {
  if (draw.top_k > 0 && draw.top_k < std::ssize(all)) {
    std::ranges::nth_element(all, all.begin() + draw.top_k - 1, std::greater{}, &Contender::score);
    all = reaching(all, all[draw.top_k - 1].score);
  }
  if (draw.top_p < 1) all = reaching(all, nucleus_edge(all, draw.top_p));
  Contender best{-std::numeric_limits<float>::infinity(), -1};
  for (const auto& [score, token] : all) {
    const float lifted = score - std::log(-std::log1p(-draw.chance(position, token)));
    if (lifted > best.score) best = {lifted, token};
  }
  return best.token;
}

/// -1 if none is allowed.
std::int32_t choose_token(std::span<const float> logits, const std::uint8_t* suppressed, const Draw& draw,
                          std::int32_t position, Contender* room) {
  Contender best{-std::numeric_limits<float>::infinity(), -1};
  for (std::int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] > best.score && suppressed[token] == 0) best = {logits[token], token};
  }
  if (draw.temperature == 0 || !std::isfinite(best.score)) return best.token;
  std::size_t count = 0;
  for (std::int32_t token = 0; token < std::ssize(logits); ++token) {
    const float score = (logits[token] - best.score) / draw.temperature;
    if (score > -kHopeless && suppressed[token] == 0) room[count++] = {score, token};
  }
  return draw_from({room, count}, draw, position);
}

template <typename T>
T* row_of(const Operand& operand, std::int64_t row, const Workspace& workspace) {
  return reinterpret_cast<T*>(Place(operand).address(workspace, row * operand.strides[0]));
}

}  // namespace

Kernel make_kernel(const Sampling& /*sampling*/, const Step& step, const Machine& /*machine*/) {
  const Shape& shape = step.inputs[1].shape;
  const auto run = [&step, tokens = static_cast<std::size_t>(shape[1])](std::int64_t row, Workspace& workspace) {
    const Draw& draw = *row_of<Draw>(step.inputs[3], row, workspace);
    const std::int32_t position = *row_of<std::int32_t>(step.inputs[0], row, workspace) + 1;
    const std::int32_t token = choose_token({row_of<float>(step.inputs[1], row, workspace), tokens},
                                            row_of<std::uint8_t>(step.inputs[2], 0, workspace), draw, position,
                                            reinterpret_cast<Contender*>(workspace.scratch));
    row_of<std::int32_t>(step.inputs[4], row, workspace)[position & (kRecentTokens - 1)] = token;
    *row_of<std::int64_t>(step.outputs[0], row, workspace) = std::max(token, 0);
    *row_of<std::int32_t>(step.outputs[1], row, workspace) = std::min(position, draw.last_position);
  };
  return {
      .name = "sampling", .tasks = shape[0], .scratch_bytes = shape[1] * std::int64_t{sizeof(Contender)}, .run = run};
}

}  // namespace octile::cpu
