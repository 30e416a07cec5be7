// Attention over a cache. A head's part of it holds panels of keys, each with a line of positions for each channel,
// then panels of values, each with a line of channels for each position, and then the scales of both. So both products
// read whole vectors in order.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/magnitude.h"
#include "engine/cpu/kernel.h"

namespace octile::cpu {
namespace {

constexpr std::int64_t kTaskQueries = 24;

/// An operand B x H x L x D.
struct Heads {
  explicit Heads(const Operand& operand) : place(operand), strides(operand.strides), depth(operand.shape[3]) {}

  [[nodiscard]] Block line(const Workspace& workspace, std::int64_t sequence, std::int64_t head,
                           std::int64_t token) const {
    return place.block(workspace, sequence * strides[0] + head * strides[1] + token * strides[2], 1, 0, depth);
  }

  Place place;
  Shape strides;
  std::int64_t depth;
};

struct Positions {
  explicit Positions(const Operand& operand) : place(operand), strides(operand.strides) {}

  [[nodiscard]] std::int32_t& at(const Workspace& workspace, std::int64_t sequence, std::int64_t token) const {
    return *reinterpret_cast<std::int32_t*>(place.address(workspace, sequence * strides[0] + token * strides[1]));
  }

  Place place;
  Shape strides;
};

/// One head of one sequence.
struct CachedHead {
  std::byte* keys = nullptr;
  std::byte* values = nullptr;
  float* key_scales = nullptr;
  float* value_scales = nullptr;
};

struct Cache {
  Cache(const CacheForm& given, const Step& step, const Machine& machine)
      : form(given),
        place(step.inputs[1]),
        positions(step.inputs[0]),
        sequences(step.inputs[1].shape[0]),
        heads(step.inputs[1].shape[1]),
        capacity(step.inputs[1].shape[2]),
        tokens(step.inputs[2].shape[2]),
        depth(step.inputs[2].shape[3]),
        last(last_position(step)),
        panel(machine.set.vectors->floats.panel) {}

  [[nodiscard]] CachedHead head(const Workspace& workspace, std::int64_t index) const {
    std::byte* const keys = place.address(workspace, index * capacity * form.entry_bytes(depth));
    const std::int64_t bytes = capacity * form.row_bytes(depth);
    auto* const scales = reinterpret_cast<float*>(keys + 2 * bytes);
    return {keys, keys + bytes, scales, scales + capacity};
  }
  [[nodiscard]] std::int64_t position(const Workspace& workspace, std::int64_t sequence, std::int64_t token) const {
    return std::clamp<std::int64_t>(positions.at(workspace, sequence, token), 0, last);
  }
  // In elements.
  [[nodiscard]] std::int64_t key_at(std::int64_t position) const {
    return position / panel * panel * depth + position % panel;
  }
  [[nodiscard]] std::int64_t value_at(std::int64_t position, std::int64_t first_channel) const {
    return first_channel * capacity + position * panel;
  }

  void rotate(float* x, std::int64_t position) const {
    if (!form.rotation.data()) return;
    const std::int64_t angles = form.rotation.shape()[1] / 2;
    const float* const cosines = static_cast<const float*>(form.rotation.data()) + 2 * angles * position;
    for (std::int64_t j = 0; j < angles; ++j) {
      float& a = x[form.interleaved ? 2 * j : j];
      float& b = x[form.interleaved ? 2 * j + 1 : j + angles];
      std::tie(a, b) = std::pair(a * cosines[j] - b * cosines[angles + j], b * cosines[j] + a * cosines[angles + j]);
    }
  }

  CacheForm form;
  Place place;
  Positions positions;
  std::int64_t sequences, heads, capacity, tokens, depth, last, panel;
};

/// Rounds `x`, which is filled up with zeros to whole panels, and returns its scale.
template <typename Stored>
float round_for_cache(const float* x, std::int64_t count, Stored* levels) {
  if constexpr (std::is_same_v<Stored, float>) {
    std::copy_n(x, count, levels);
    return 1;
  } else {
    constexpr float kHighest = std::numeric_limits<Stored>::max();
    constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the level in the last bits.
    const float largest = largest_magnitude(std::span(x, count));
    const float gain = largest > 1e-30F ? kHighest / largest : 0;
    for (std::int64_t i = 0; i < count; ++i)
      levels[i] = static_cast<Stored>(std::bit_cast<std::int32_t>(x[i] * gain + kRounder));
    return largest / kHighest;
  }
}

template <typename Stored>
Kernel write_kernel(const Cache& cache, const Step& step, const VectorKernels& vectors) {
  const auto run = [cache, &vectors, keys = Heads(step.inputs[2]), values = Heads(step.inputs[3]),
                    receipts = Positions(step.outputs[0])](std::int64_t item, Workspace& workspace) {
    const std::int64_t token = item % cache.tokens;
    const std::int64_t index = item / cache.tokens;
    const std::int64_t sequence = index / cache.heads;
    const std::int64_t position = cache.position(workspace, sequence, token);
    const CachedHead head = cache.head(workspace, index);
    const std::int64_t padded = round_up(cache.depth, cache.panel);
    std::array<Stored, kDeepestHead> levels;  // NOLINT(*-member-init): each use writes what it reads.
    float* const x = workspace.first;
    vectors.load(keys.line(workspace, sequence, index % cache.heads, token), x, 0);
    cache.rotate(x, position);
    head.key_scales[position] = round_for_cache(x, cache.depth, levels.data());
    Stored* const key = reinterpret_cast<Stored*>(head.keys) + cache.key_at(position);
    for (std::int64_t i = 0, end = cache.depth, pitch = cache.panel; i < end; ++i) key[i * pitch] = levels[i];

    vectors.load(values.line(workspace, sequence, index % cache.heads, token), x, 0);
    std::fill(x + cache.depth, x + padded, 0.0F);
    head.value_scales[position] = round_for_cache(x, padded, levels.data());
    for (std::int64_t first = 0; first < padded; first += cache.panel)
      std::copy_n(&levels[first], cache.panel,
                  reinterpret_cast<Stored*>(head.values) + cache.value_at(position, first));
    if (index % cache.heads == 0)
      receipts.at(workspace, sequence, token) = cache.positions.at(workspace, sequence, token);
  };
  return kernel_of_items("cache write", cache.sequences * cache.heads * cache.tokens, 8 * cache.depth, run);
}

/// A task takes the queries of a few tokens that share a head of the cache.
class CacheReader {
 public:
  CacheReader(const CachedAttention& attention, const Step& step, const Machine& machine)
      : attention_(attention),
        vectors_(*machine.set.vectors),
        cache_(attention.form, step, machine),
        queries_(step.inputs[2]),
        output_(step.outputs[0]),
        sharing_(step.inputs[2].shape[1] / cache_.heads),
        band_(std::clamp<std::int64_t>(kTaskQueries / sharing_, 1, cache_.tokens)),
        pitch_(round_up(cache_.depth, 2 * kMaxLanes)),
        scores_pitch_(cache_.capacity + kMaxLanes),
        rows_at_(scratch_.take(band_ * sharing_ * pitch_)),
        scores_at_(scratch_.take(band_ * sharing_ * scores_pitch_)) {}

  [[nodiscard]] Kernel kernel() const {
    return {.name = "cached attention",
            .tasks = cache_.sequences * cache_.heads * ceil_div(cache_.tokens, band_),
            .scratch_bytes = scratch_.bytes(),
            .run = *this};
  }

  void operator()(std::int64_t task, Workspace& workspace) const {
    const std::int64_t bands = ceil_div(cache_.tokens, band_);
    const std::int64_t first_token = task % bands * band_;
    const std::int64_t sequence = task / bands / cache_.heads;
    const std::int64_t first_head = task / bands % cache_.heads * sharing_;
    const auto count = static_cast<int>(std::min(band_, cache_.tokens - first_token) * sharing_);
    const auto line = [&](const Heads& of, int row) {
      return of.line(workspace, sequence, first_head + row % sharing_, first_token + row / sharing_);
    };
    const auto position = [&](int row) { return cache_.position(workspace, sequence, first_token + row / sharing_); };
    float* const rows = reinterpret_cast<float*>(workspace.scratch) + rows_at_;
    float* const scores = reinterpret_cast<float*>(workspace.scratch) + scores_at_;
    Seen all{cache_.capacity, 0};
    for (int row = 0; row < count; ++row) {
      float* const query = rows + row * pitch_;
      vectors_.load(line(queries_, row), query, 0);
      cache_.rotate(query, position(row));
      scale(query, cache_.depth, attention_.scale / (attention_.cap != 0 ? attention_.cap : 1));
      all = {std::min(all.first, seen_from(position(row)).first), std::max(all.end, position(row) + 1)};
    }
    const CachedHead head = cache_.head(workspace, task / bands);
    const int bits = cache_.form.bits;
    for (std::int64_t key = all.first / cache_.panel * cache_.panel; key < all.end; key += cache_.panel) {
      vectors_.multiply_cached({rows, pitch_, count, head.keys + cache_.key_at(key) * bits / 8, bits, cache_.depth,
                                scores + key, scores_pitch_});
    }
    for (int row = 0; row < count; ++row) {
      float* const weights = scores + row * scores_pitch_;
      const Seen own = seen_from(position(row));
      weigh(weights + own.first, own, head, first_head + row % sharing_);
      std::fill(weights + all.first, weights + own.first, 0.0F);
      std::fill(weights + own.end, weights + all.end, 0.0F);
    }
    for (std::int64_t channel = 0; channel < cache_.depth; channel += cache_.panel) {
      vectors_.multiply_cached({scores + all.first, scores_pitch_, count,
                                head.values + cache_.value_at(all.first, channel) * bits / 8, bits, all.end - all.first,
                                rows + channel, pitch_});
    }
    for (int row = 0; row < count; ++row) vectors_.store(rows + row * pitch_, 0, line(output_, row));
  }

 private:
  struct Seen {
    std::int64_t first = 0;
    std::int64_t end = 0;
  };

  [[nodiscard]] Seen seen_from(std::int64_t position) const {
    return {attention_.window > 0 ? std::max<std::int64_t>(position + 1 - attention_.window, 0) : 0, position + 1};
  }

  void scale(float* values, std::int64_t count, float factor) const {
    const Block line = floats_like({.columns = round_up(count, vectors_.lanes)}, values, 0);
    vectors_.combine_in_place(Elementwise::Op::Mul, line,
                              {.data = reinterpret_cast<std::byte*>(&factor), .column_stride = 0}, line);
  }

  /// From products with the keys' levels to the weights of the values' levels.
  void weigh(float* scores, Seen seen, const CachedHead& head, std::int64_t query_head) const {
    const std::int64_t count = seen.end - seen.first;
    vectors_.combine(Elementwise::Op::Mul, scores, head.key_scales + seen.first, count);
    if (attention_.cap != 0) {
      vectors_.activate({Activation::Kind::Tanh}, scores, count);
      scale(scores, count, attention_.cap);
    }
    if (const auto* biases = static_cast<const float*>(attention_.biases.data())) {
      biases += query_head * attention_.biases.shape()[1];
      for (std::int64_t i = 0; i < count; ++i) scores[i] += biases[count - 1 - i];
    }
    vectors_.softmax_rows(scores, 1, count, 0);
    vectors_.combine(Elementwise::Op::Mul, scores, head.value_scales + seen.first, count);
  }

  const CachedAttention& attention_;
  const VectorKernels& vectors_;
  Cache cache_;
  Heads queries_;
  Heads output_;
  std::int64_t sharing_;
  std::int64_t band_;
  std::int64_t pitch_;
  std::int64_t scores_pitch_;
  ScratchPlan scratch_;
  std::int64_t rows_at_;
  std::int64_t scores_at_;
};

}  // namespace

Kernel make_kernel(const CacheWrite& write, const Step& step, const Machine& machine) {
  const auto kernel = write.form.bits == 32   ? write_kernel<float>
                      : write.form.bits == 16 ? write_kernel<std::int16_t>
                                              : write_kernel<std::int8_t>;
  return kernel(Cache(write.form, step, machine), step, *machine.set.vectors);
}

Kernel make_kernel(const CachedAttention& attention, const Step& step, const Machine& machine) {
  return CacheReader(attention, step, machine).kernel();
}

}  // namespace octile::cpu
