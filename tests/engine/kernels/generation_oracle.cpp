// The oracle's cache has the entries of a head in order: the key, the value and their scales.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/tensors.h"
#include "engine/kernels/oracle.h"

namespace octile::testing {
namespace {

using Numbers = std::vector<double>;

Numbers rotated(Numbers x, const CacheForm& form, std::int64_t position) {
  const std::int64_t angles = form.rotation.size() > 0 ? form.rotation.shape()[1] / 2 : 0;
  for (std::int64_t j = 0; j < angles; ++j) {
    const double cosine = form.rotation.values<float>()[2 * angles * position + j];
    const double sine = form.rotation.values<float>()[2 * angles * position + angles + j];
    double& real = x[form.interleaved ? 2 * j : j];
    double& imaginary = x[form.interleaved ? 2 * j + 1 : j + angles];
    const double before = real;
    real = before * cosine - imaginary * sine;
    imaginary = before * sine + imaginary * cosine;
  }
  return x;
}

/// The key or the value of an entry.
class CachedRow {
 public:
  CachedRow(const Step& step, Memory& memory, const CacheForm& form, std::int64_t head, std::int64_t position, int part)
      : bytes_(form.bits / 8), depth_(step.inputs[2].shape[3]) {
    const Operand& cache = step.inputs[1];
    std::uint8_t* const entry =
        &memory[cache.buffer].at(cache.offset + (head * cache.shape[2] + position) * cache.shape[3]);
    elements_ = entry + part * form.row_bytes(depth_);
    scale_ = entry + 2 * form.row_bytes(depth_) + part * sizeof(double);
  }

  void write(const Numbers& x) const {
    const double largest = std::abs(std::ranges::max(x, {}, [](double value) { return std::abs(value); }));
    const double scale = largest / (std::ldexp(1, 8 * bytes_ - 1) - 1);
    std::memcpy(scale_, &scale, sizeof scale);
    for (std::int64_t i = 0; i < depth_; ++i) {
      const std::int64_t level = scale > 0 ? std::llrint(x[i] / scale) : 0;
      std::memcpy(elements_ + i * bytes_, &level, bytes_);
    }
  }

  [[nodiscard]] Numbers read() const {
    double scale = 0;
    std::memcpy(&scale, scale_, sizeof scale);
    Numbers x(depth_);
    for (std::int64_t i = 0; i < depth_; ++i) {
      std::int64_t level = 0;
      std::memcpy(&level, elements_ + i * bytes_, bytes_);
      x[i] = scale * static_cast<double>(level << (64 - 8 * bytes_) >> (64 - 8 * bytes_));
    }
    return x;
  }

 private:
  int bytes_;
  std::int64_t depth_;
  std::uint8_t* elements_ = nullptr;
  std::uint8_t* scale_ = nullptr;
};

/// Calls `visit(sequence, head, position, row)` for each row of `step.inputs[2]`.
void for_each_head_row(const Step& step, const Memory& memory, const auto& visit) {
  const Shape& shape = step.inputs[2].shape;
  const Numbers positions = read_stored(step.inputs[0], memory);
  for (std::int64_t row = 0; row < element_count(shape) / shape[3]; ++row) {
    const std::int64_t sequence = row / shape[2] / shape[1];
    visit(sequence, row / shape[2] % shape[1],
          static_cast<std::int64_t>(positions[sequence * shape[2] + row % shape[2]]), row);
  }
}

Numbers row_in(const Numbers& all, std::int64_t row, std::int64_t length) {
  return {all.begin() + row * length, all.begin() + (row + 1) * length};
}

void write_cache(const CacheForm& form, const Step& step, Memory& memory) {
  const Shape& shape = step.inputs[2].shape;
  const Numbers keys = read_stored(step.inputs[2], memory);
  const Numbers values = read_stored(step.inputs[3], memory);
  for_each_head_row(step, memory, [&](auto sequence, auto head, auto position, auto row) {
    CachedRow(step, memory, form, sequence * shape[1] + head, position, 0)
        .write(rotated(row_in(keys, row, shape[3]), form, position));
    CachedRow(step, memory, form, sequence * shape[1] + head, position, 1).write(row_in(values, row, shape[3]));
  });
  write_stored(step.outputs[0], read_stored(step.inputs[0], memory), memory);
}

void attend(const CachedAttention& attention, const Step& step, Memory& memory) {
  const Shape& shape = step.inputs[2].shape;
  const std::int64_t cached_heads = step.inputs[1].shape[1];
  const Numbers queries = read_stored(step.inputs[2], memory);
  Numbers result;
  for_each_head_row(step, memory, [&](auto sequence, auto head, auto position, auto row) {
    const Numbers query = rotated(row_in(queries, row, shape[3]), attention.form, position);
    const auto cached = [&](std::int64_t distance, int part) {
      return CachedRow(step, memory, attention.form, sequence * cached_heads + head * cached_heads / shape[1],
                       position - distance, part)
          .read();
    };
    Numbers scores;
    for (std::int64_t distance = 0; distance <= position && (attention.window == 0 || distance < attention.window);
         ++distance) {
      double score = attention.scale * std::inner_product(query.begin(), query.end(), cached(distance, 0).begin(), 0.0);
      if (attention.cap != 0) score = attention.cap * std::tanh(score / attention.cap);
      if (attention.biases.size() > 0)
        score += attention.biases.values<float>()[head * attention.biases.shape()[1] + distance];
      scores.push_back(score);
    }
    const double largest = std::ranges::max(scores);
    double total = 0;
    for (double& score : scores) total += score = std::exp(score - largest);
    Numbers mixed(shape[3]);
    for (std::int64_t distance = 0; distance < std::ssize(scores); ++distance) {
      for (std::size_t i = 0; const double value : cached(distance, 1)) mixed[i++] += scores[distance] / total * value;
    }
    result.insert(result.end(), mixed.begin(), mixed.end());
  });
  write_stored(step.outputs[0], result, memory);
}

int drawn_token(const Numbers& logits, const Numbers& suppressed, const Draw& draw, int position) {
  std::vector<int> kept;
  for (int token = 0; token < std::ssize(logits); ++token) {
    if (suppressed[token] == 0 && logits[token] > -INFINITY) kept.push_back(token);
  }
  std::ranges::stable_sort(kept, std::greater{}, [&](int token) { return logits[token]; });
  if (kept.empty() || draw.temperature == 0) return kept.empty() ? -1 : kept[0];
  const auto keep_down_to = [&](double least) {
    std::erase_if(kept, [&](int token) { return logits[token] < least; });
  };
  if (draw.top_k > 0 && draw.top_k < std::ssize(kept)) keep_down_to(logits[kept[draw.top_k - 1]]);
  Numbers sums;
  for (const int token : kept)
    sums.push_back((sums.empty() ? 0 : sums.back()) + std::exp((logits[token] - logits[kept[0]]) / draw.temperature));
  if (draw.top_p < 1)
    keep_down_to(logits[kept[std::ranges::lower_bound(sums, draw.top_p * sums.back()) - sums.begin()]]);
  return std::ranges::max(kept, {}, [&](int token) {
    return logits[token] / draw.temperature - std::log(-std::log1p(-double{draw.chance(position, token)}));
  });
}

void sample(const Step& step, Memory& memory) {
  Numbers positions = read_stored(step.inputs[0], memory);
  Numbers recent = read_stored(step.inputs[4], memory);
  const Numbers logits = read_stored(step.inputs[1], memory);
  Numbers tokens;
  for (std::int64_t row = 0; row < std::ssize(positions); ++row) {
    Draw draw;
    std::memcpy(static_cast<void*>(&draw), &memory[step.inputs[3].buffer][row * sizeof draw], sizeof draw);
    const int position = static_cast<int>(positions[row]) + 1;
    const int token =
        drawn_token(row_in(logits, row, step.inputs[1].shape[1]), read_stored(step.inputs[2], memory), draw, position);
    recent[row * kRecentTokens + position % kRecentTokens] = token;
    tokens.push_back(std::max(token, 0));
    positions[row] = std::min(position, draw.last_position);
  }
  write_stored(step.inputs[4], recent, memory);
  write_stored(step.outputs[0], tokens, memory);
  write_stored(step.outputs[1], positions, memory);
}

}  // namespace

bool run_generation_oracle(const Step& step, Memory& memory) {
  const auto* write = std::get_if<CacheWrite>(&step.operation);
  const auto* attention = std::get_if<CachedAttention>(&step.operation);
  const bool samples = std::holds_alternative<Sampling>(step.operation);
  if (write) write_cache(write->form, step, memory);
  if (attention) attend(*attention, step, memory);
  if (samples) sample(step, memory);
  return write || attention || samples;
}

}  // namespace octile::testing
