#include "quant/methods/block_grids.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/magnitude.h"
#include "core/parallel.h"
#include "core/tensors.h"
#include "graph/packed.h"
#include "quant/plan/weights.h"

namespace octile {
namespace {

float nearest_level(float scaled, int bits) {
  const auto middle = static_cast<float>(1 << (bits - 1));
  return round_to_even(std::clamp(scaled, -middle, middle - 1));
}

/// Tries levels from several scales, each with the scale that then fits them best.
float best_4bit_scale(std::span<const float> block, const float* importance) {
  const float extreme = std::ranges::max(block, {}, [](float weight) { return std::abs(weight); });
  if (std::abs(extreme) < 1e-30F) return 0;
  float best = extreme / -8;
  float explained = 0;
  for (const float reach : {8.0F, 7.0F, 7.3F, 7.6F, 8.3F, 8.6F, 9.0F}) {
    float common = 0;
    float own = 0;
    for (std::size_t i = 0; i < block.size(); ++i) {
      const float level = nearest_level(block[i] * (-reach / extreme), 4);
      common += importance[i] * level * (block[i] / extreme);
      own += importance[i] * level * level;
    }
    if (own > 0 && common * common > explained * own) {
      explained = common * common / own;
      best = common / own * extreme;
    }
  }
  return best;
}

/// Whether halves hold the scales that matter to each row with a few digits.
bool suit_halves(const Matrix& scales) {
  const float overall = largest_magnitude(scales.tensor().values<float>());
  for (std::int64_t row = 0; row < scales.rows(); ++row) {
    const float largest = largest_magnitude({scales[row], static_cast<std::size_t>(scales.columns())});
    if (largest < 0x1p-20F && largest > 1e-6F * overall) return false;
  }
  return overall < 6e4F;
}

}  // namespace

Matrix rows_of_blocks(const Tensor& weights, const PackedPlan& plan) {
  return Matrix(plan.axis == 1 ? weights : transposed(weights, {1, 0}));
}

std::vector<float> importance_of(std::span<const double> powers) {
  constexpr double kFloor = 0.01;
  const double mean = std::accumulate(powers.begin(), powers.end(), 0.0) / static_cast<double>(powers.size());
  std::vector<float> importance(powers.size(), 1);
  for (std::size_t i = 0; i < powers.size() && std::isnormal(mean); ++i)
    importance[i] = static_cast<float>(kFloor + powers[i] / mean);
  return importance;
}

Matrix block_scales(const Matrix& rows, const PackedPlan& plan, std::span<const float> importance, int threads) {
  const std::vector<float> ones(rows.columns(), 1);
  if (importance.empty()) importance = ones;
  Matrix scales(rows.rows(), ceil_div(rows.columns(), plan.block));
  for_each_in_parallel(rows.rows(), threads, [&](std::int64_t row, int /*worker*/) {
    for (std::int64_t first = 0; first < rows.columns(); first += plan.block) {
      const std::span<const float> block(rows[row] + first, std::min<std::int64_t>(plan.block, rows.columns() - first));
      scales[row][first / plan.block] =
          plan.bits == 4 ? best_4bit_scale(block, &importance[first]) : largest_magnitude(block) / 127;
    }
  });
  return suit_halves(scales) ? Matrix(cast(cast(scales.tensor(), DataType::Float16), DataType::Float32)) : scales;
}

void set_levels(PackedPlan& plan, const Matrix& rows, const Matrix& scales, int threads) {
  Tensor levels(DataType::UInt8, rows.tensor().shape());
  const auto middle = static_cast<float>(1 << (plan.bits - 1));
  for_each_in_parallel(rows.rows(), threads, [&](std::int64_t row, int /*worker*/) {
    std::uint8_t* const to = &levels.values<std::uint8_t>()[row * rows.columns()];
    for (std::int64_t first = 0; first < rows.columns(); first += plan.block) {
      const float scale = scales[row][first / plan.block];
      const float gain = std::isnormal(scale) ? 1 / scale : 0;
      for (std::int64_t i = first; i < std::min(first + plan.block, rows.columns()); ++i)
        to[i] = static_cast<std::uint8_t>(nearest_level(rows[row][i] * gain, plan.bits) + middle);
    }
  });
  const Tensor stored =
      stored_levels(plan.axis == 1 ? levels : transposed(levels, {1, 0}), plan.bits == 4 ? kInt4 : DataType::Int8);
  plan.levels = viewed_as(stored, DataType::UInt8, {static_cast<std::int64_t>(stored.byte_size())});
  plan.scales = plan.axis == 1 ? scales.tensor() : transposed(scales.tensor(), {1, 0});
  const Tensor halves = cast(plan.scales, DataType::Float16);
  if (std::ranges::equal(to_floats(halves), plan.scales.values<float>())) plan.scales = halves;
}

void round_to_nearest(PackedPlan& plan, const Tensor& weights, int threads) {
  if (plan.levels.size() > 0 || !plan.tied_to.empty()) return;
  if (plan.block > 0) {
    const Matrix rows = rows_of_blocks(weights, plan);
    return set_levels(plan, rows, block_scales(rows, plan, {}, threads), threads);
  }
  const WeightPlan channels = plan_weights(weights, plan.axis, {}, Target{}.smallest_scale);
  plan.levels = viewed_as(quantize_weights(weights, channels), DataType::UInt8, {weights.size()});
  plan.scales = Tensor::from({std::ssize(channels.scales)}, channels.scales);
}

}  // namespace octile
