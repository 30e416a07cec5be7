// Histograms, calibrators and saved statistics, against the same quantities computed from the raw values.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "core/files.h"
#include "core/tensors.h"
#include "quant/measuring/comparison.h"
#include "quant/measuring/references.h"
#include "quant/statistics/calibrators.h"
#include "quant/statistics/sample_sets.h"
#include "quant/statistics/statistics.h"
#include "support/fixtures.h"

namespace octile::testing {
namespace {

using Kind = ActivationFormat::Kind;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

Tensor vector_of(const std::vector<float>& values) { return Tensor::from({std::ssize(values)}, values); }

Histogram summary_of(const std::vector<float>& values) {
  Histogram histogram;
  add_to_histogram(histogram, vector_of(values), -1);
  return histogram;
}

std::vector<float> heavy_tailed(int count, bool is_signed) {
  std::mt19937 generator(3);
  std::exponential_distribution<float> magnitude;
  std::vector<float> values(count);
  for (float& value : values) value = magnitude(generator) * (is_signed && generator() % 2 == 0 ? -1.0F : 1.0F);
  return values;
}

Range range_by(const std::string& calibrator, const std::vector<float>& values, Kind format = Kind::Signed) {
  return calibrate(summary_of(values), parse_calibrator(calibrator).value(), {format});
}

float threshold_by(const std::string& calibrator, const std::vector<float>& values) {
  const Range range = range_by(calibrator, values);
  return std::max(-range.low, range.high);
}

double squared_error(const std::vector<float>& values, float threshold) {
  const double step = threshold / 127.0;
  double sum = 0;
  for (const float value : values)
    sum += std::pow(std::clamp(std::nearbyint(value / step), -128.0, 127.0) * step - value, 2);
  return sum;
}

void expect_equal(const Histogram& a, const Histogram& b) {
  EXPECT_TRUE(a.pages == b.pages);
  EXPECT_EQ(std::tie(a.zeros, a.non_finite, a.min, a.max), std::tie(b.zeros, b.non_finite, b.min, b.max));
  EXPECT_EQ(a.channel_min, b.channel_min);
  EXPECT_EQ(a.channel_max, b.channel_max);
}

TEST(Histogram, CountsEachKindOfValueOnceAndKeepsExactExtremes) {
  const Histogram histogram =
      summary_of({0.0F, -0.0F, kInfinity, 1.5F, std::nanf(""), -3.25F, 1.5F, -kInfinity, 1e-42F});
  EXPECT_EQ(histogram.zeros, 2);
  EXPECT_EQ(histogram.non_finite, 3);
  EXPECT_EQ(histogram.min, -3.25F);
  EXPECT_EQ(histogram.max, 1.5F);
  EXPECT_EQ(histogram.pages.size(), 3);
  EXPECT_EQ(histogram.pages.at(127)[512], 2);
}

TEST(Histogram, KeepsARangeForEachChannelUntilTheirNumberChanges) {
  Histogram histogram;
  add_to_histogram(histogram, Tensor::from<float>({2, 2, 2}, {1, 2, -5, 0, 3, 1, 7, 6}), 1);
  add_to_histogram(histogram, Tensor(DataType::Float32, {0, 5, 2}), 1);
  EXPECT_EQ(histogram.channel_min, (std::vector<float>{1, -5}));
  EXPECT_EQ(histogram.channel_max, (std::vector<float>{3, 7}));
  add_to_histogram(histogram, Tensor(DataType::Float32, {1, 3}), 1);
  add_to_histogram(histogram, Tensor(DataType::Float32, {1, 3}), 1);
  EXPECT_TRUE(histogram.channel_min.empty());
}

TEST(Histogram, MergesToTheSameWhateverTheOrder) {
  Histogram forward;
  Histogram backward;
  for (std::uint32_t i = 0; i < 6; ++i) {
    const auto sample = [](std::uint32_t seed) {
      return random_tensor(DataType::Float32, {3, 4, 50}, seed, -1, 1.0F * seed);
    };
    add_to_histogram(forward, sample(i), 1);
    Histogram part;
    add_to_histogram(part, sample(5 - i), 1);
    merge_histograms(backward, part);
  }
  expect_equal(forward, backward);
}

TEST(Grids, FollowTheFormat) {
  EXPECT_EQ(grid_for({0.5F, 255}, {Kind::SignedOrUnsigned}), (QuantGrid{{DataType::UInt8}, 1, 0}));
  EXPECT_EQ(grid_for({-254, 3}, {Kind::SignedOrUnsigned}), (QuantGrid{{DataType::Int8}, 2, 0}));
  EXPECT_EQ(grid_for({0, 127}, {Kind::Signed}), (QuantGrid{{DataType::Int8}, 1, 0}));
  EXPECT_EQ(grid_for({-10, 500}, {Kind::Asymmetric}), (QuantGrid{{DataType::UInt8}, 2, 5}));
  EXPECT_EQ(grid_for({-3, 1}, {.kind = Kind::Signed, .power_of_two = true}).scale, 1.0F / 32);
  EXPECT_EQ(grid_for({0, 1e-9F}, {}, 1e-7F).scale, 1e-7F);
  const QuantGrid unit{{DataType::Int8}, 1, 0};
  EXPECT_EQ((std::vector{snap(2.5F, unit), snap(-3.5F, unit), snap(-1e9F, unit)}), (std::vector<float>{2, -4, -128}));
}

TEST(Calibrators, PercentileMatchesSortingOnEitherTail) {
  std::vector<float> values = heavy_tailed(20000, false);
  std::ranges::sort(values);
  const float wanted = values[19799];
  EXPECT_NEAR(range_by("percentile:99", values).high, wanted, wanted / 500);
  for (float& value : values) value = -value;
  EXPECT_NEAR(range_by("percentile:99", values).low, -wanted, wanted / 500);
  EXPECT_EQ(range_by("percentile:100", values).low, values.back());
  EXPECT_EQ(range_by("minmax", values).low, values.back());
}

TEST(Calibrators, MseAndOctavComeCloseToTheLeastErrorOfAnyThreshold) {
  const std::vector<float> values = heavy_tailed(30000, true);
  const float peak = threshold_by("minmax", values);
  double least = kInfinity;
  for (int step = 25; step <= 50; ++step) least = std::min(least, squared_error(values, peak * step / 50));
  EXPECT_LT(squared_error(values, threshold_by("mse", values)), least * 1.02);
  EXPECT_LT(squared_error(values, threshold_by("octav", values)), least * 1.05);
  EXPECT_GE(threshold_by("auto", values), threshold_by("mse", values));
}

/// The divergence as pytorch-quantization defines it, cell by cell.
double plain_divergence(const std::vector<double>& counts, int cells) {
  std::vector<double> level_sum(128);
  std::vector<double> level_used(128);
  double kept = 0;
  double total = 0;
  for (int k = 0; k < std::ssize(counts); ++k) {
    total += counts[k];
    if (k >= cells) continue;
    kept += counts[k];
    level_sum[k * 128 / cells] += counts[k];
    level_used[k * 128 / cells] += counts[k] > 0 ? 1 : 0;
  }
  double sum = 0;
  for (int k = 0; k < cells; ++k) {
    const double p = (counts[k] + (k == cells - 1 ? total - kept : 0)) / total;
    const double q = counts[k] > 0 ? level_sum[k * 128 / cells] / level_used[k * 128 / cells] / kept : 0;
    if (p > 0) sum += p * std::log(p / q);
  }
  return sum;
}

TEST(Calibrators, EntropyFindsTheLeastDivergence) {
  // With a peak of 64 and the rest under 32, no bin of the histogram straddles two of the 2048 cells.
  std::vector<float> values = heavy_tailed(50000, true);
  values.push_back(64);
  std::vector<double> counts(2048);
  for (const float value : values) counts[std::min(static_cast<int>(std::abs(value) * 32), 2047)] += 1;
  counts[0] = counts[1];
  int best = 2048;
  for (int cells = 600; cells >= 128; --cells) {
    if (plain_divergence(counts, cells) < plain_divergence(counts, best)) best = cells;
  }
  EXPECT_FLOAT_EQ(threshold_by("entropy", values), best / 32.0F);
}

TEST(Calibrators, NoneErasesASparseOrConstantTensor) {
  std::vector<float> sparse(100000);
  sparse[7] = 3;
  for (const char* name : {"auto", "minmax", "percentile", "entropy", "mse", "octav"}) {
    EXPECT_NEAR(threshold_by(name, sparse), 3, 0.01) << name;
    EXPECT_NEAR(threshold_by(name, {-2, -2, -2}), 2, 0.02) << name;
  }
}

TEST(Calibrators, AutoKeepsPixelsExact) {
  std::vector<float> pixels(20000, 255);
  for (int i = 1; i < 20000; ++i) pixels[i] = static_cast<float>(i % 200);
  EXPECT_EQ(range_by("auto", pixels, Kind::SignedOrUnsigned).high, 255);
}

TEST(Calibrators, ReportTheClippedShareAndRefuseBadNumbers) {
  EXPECT_DOUBLE_EQ(clipped_share(summary_of({0, 1, -200, 300}), {{DataType::Int8}, 1, 0}), 0.5);
  EXPECT_FALSE(parse_calibrator("best"));
  for (const char* text : {"percentile:0", "percentile:101", "percentile:x", "range:2:1", "range:1", "range:0:1e60"}) {
    EXPECT_TRUE(contains(error_of([&] { parse_calibrator(text); }), text));
  }
}

TEST(Statistics, SurviveAFileAndAreRefusedOnceDamaged) {
  const ScratchFolder folder;
  Statistics statistics{.key = {1, ~0ULL, 3}};
  add_to_histogram(statistics.tensors["a b"], random_tensor(DataType::Float32, {2, 3, 99}, 1), 1);
  statistics.tensors["empty"] = {};
  save_statistics(statistics, folder / "s");
  const Statistics read = load_statistics(folder / "s");
  EXPECT_EQ(read.key, statistics.key);
  for (const auto& [name, histogram] : statistics.tensors) expect_equal(read.tensors.at(name), histogram);

  const std::string bytes(map_file(folder / "s", "statistics").text());
  std::string flipped = bytes;
  flipped[bytes.size() / 2] ^= 1;
  for (const std::string& damaged : {std::string(), bytes.substr(0, 20), bytes.substr(0, bytes.size() - 1), flipped}) {
    write_file(folder / "damaged.stats", damaged);
    EXPECT_TRUE(contains(error_of([&] { load_statistics(folder / "damaged.stats"); }), "damaged.stats"));
  }
}

TEST(Padding, IsLeftOutOfEachLayoutOfASequence) {
  const Tensor mask = Tensor::from<std::int64_t>({2, 3}, {1, 1, 0, 1, 0, 0});
  const std::vector<float> counting{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const auto kept = [&](const Shape& shape) { return to_floats(without_padding(Tensor::from(shape, counting), mask)); };
  EXPECT_EQ(kept({2, 3, 2}), (std::vector<float>{0, 1, 2, 3, 6, 7}));
  EXPECT_EQ(kept({6, 2}), (std::vector<float>{0, 1, 2, 3, 6, 7}));
  EXPECT_EQ(kept({2, 2, 3}), (std::vector<float>{0, 1, 3, 4, 6, 9}));
  EXPECT_EQ(kept({2, 6}), counting);
}

TEST(Comparison, SeesALostSliceThatTheWholeHides) {
  Tensor boxes = random_tensor(DataType::Float32, {1, 100, 5}, 1, 0, 640);
  Tensor lost = boxes.clone();
  for (int row = 0; row < 100; ++row) {
    boxes.values<float>()[row * 5 + 4] /= 640;
    lost.values<float>()[row * 5 + 4] = 0;
  }
  Comparison comparison;
  comparison.add("boxes", boxes, lost);
  const OutputQuality quality = comparison.qualities().at(0);
  EXPECT_GT(quality.cosine, 0.9999);
  EXPECT_EQ(quality.worst_slice, "index 4 of axis 2");
  EXPECT_TRUE(quality.collapsed);
}

TEST(Comparison, ALossChangeCountsEachSampleByItsOwnRatio) {
  const auto with_errors = [](const std::vector<float>& errors) {
    std::vector<Comparison> samples(errors.size());
    for (std::size_t i = 0; i < errors.size(); ++i)
      samples[i].add("y", Tensor::from<float>({1}, {1}), Tensor::from<float>({1}, {1 + errors[i]}));
    return samples;
  };
  const std::vector<Comparison> before = with_errors({0.1F, 0.1F, 0.1F, 0.1F});
  const LossChange even = loss_change(before, with_errors({0.2F, 0.2F, 0.2F, 0.2F}));
  EXPECT_NEAR(even.db, 6, 0.2);
  EXPECT_NEAR(even.standard_error, 0, 1e-3);
  const LossChange one_hard = loss_change(before, with_errors({0.05F, 0.05F, 0.05F, 0.4F}));
  EXPECT_LT(one_hard.db, 0);
  EXPECT_GT(one_hard.standard_error, -one_hard.db);
}

TEST(Padding, CopiesGetZerosAtTheFarEndsOfTheOneFloatInputThatVaries) {
  std::vector<Batch> batches{{{{"x", Tensor::from<float>({1, 2, 1}, {1, 2})}}},
                             {{{"x", Tensor::from<float>({1, 1, 2}, {3, 4})}}}};
  const std::vector<Batch> copies = padded_copies(batches);
  ASSERT_EQ(copies.size(), 2);
  EXPECT_EQ(to_floats(copies[0].feed.at("x")), (std::vector<float>{1, 0, 2, 0}));
  EXPECT_EQ(to_floats(copies[1].feed.at("x")), (std::vector<float>{3, 4, 0, 0}));
  for (Batch& batch : batches) batch.feed["mask"] = batch.feed["x"];
  EXPECT_TRUE(padded_copies(batches).empty());
}

TEST(Comparison, CreditsClassScoresWhateverTheirOffsetOnlyIfTheirProbabilitiesHold) {
  for (const float offset : {0.0F, -50.0F}) {
    for (const auto& [noisy, credit] : {std::pair{2, 5.0}, std::pair{1, 0.0}}) {
      std::vector<float> expected{offset + 9, offset + 9, offset, offset};
      std::vector<float> actual = expected;
      actual[noisy] += 1;
      Comparison comparison;
      comparison.add("y", Tensor::from({1, 4}, expected), Tensor::from({1, 4}, actual));
      comparison.add_class_scores(Tensor::from({1, 4}, expected), Tensor::from({1, 4}, actual));
      EXPECT_NEAR(comparison.worst_sqnr_db(5), 10 * std::log10(4 * 4.5 * 4.5) + credit, 1e-3);
    }
  }
}

TEST(Comparison, NoisyClassScoresHaveCollapsedOnlyIfTheyDecideOtherwise) {
  const Tensor expected = Tensor::from<float>({1, 4}, {9, 0, 0, 0});
  for (const auto& [second, collapsed] : {std::pair{4.0F, false}, std::pair{10.0F, true}}) {
    const Tensor actual = Tensor::from<float>({1, 4}, {9, second, -4, 0});
    Comparison comparison;
    comparison.add("y", expected, actual);
    EXPECT_LT(comparison.margin_db(), 0);
    comparison.add_class_scores(expected, actual);
    EXPECT_EQ(comparison.margin_db() < 0, collapsed);
  }
}

TEST(Comparison, OneChangedDecisionDoesNotMakeItsClassCollapsed) {
  std::vector<float> expected;
  for (int row = 0; row < 100; ++row) expected.insert(expected.end(), {row > 0 ? 1.0F : 0.0F, row > 0 ? 0.0F : 1.0F});
  std::vector<float> actual = expected;
  std::swap(actual[0], actual[1]);
  Comparison comparison;
  comparison.add("y", Tensor::from({100, 2}, expected), Tensor::from({100, 2}, actual), true);
  EXPECT_GT(comparison.margin_db(), 0);
}

TEST(Comparison, TheTrueSqnrLiesInTheIntervalEvenIfErrorsHaveALongTail) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (const auto& [count, spread] : {std::pair{3, 0.1F}, std::pair{8, 0.5F}, std::pair{32, 1.0F}}) {
    // Each sample's errors have a size of their own, whose logarithm is normal.
    const double truth = 40 - 10 * std::log10(std::exp(2 * spread * spread));
    int inside = 0;
    double widths = 0;
    for (int draw = 0; draw < 200; ++draw) {
      std::vector<Comparison> samples(count);
      for (Comparison& sample : samples) {
        const float size = 0.01F * std::exp(spread * normal(random));
        std::vector<float> exact(16);
        std::vector<float> noisy;
        noisy.reserve(exact.size());
        for (float& value : exact) noisy.push_back((value = normal(random)) + size * normal(random));
        sample.add("y", vector_of(exact), vector_of(noisy));
      }
      const OutputQuality quality = qualities_of(samples).at(0);
      inside += quality.lowest_sqnr_db <= truth && truth <= quality.highest_sqnr_db ? 1 : 0;
      widths += quality.highest_sqnr_db - quality.lowest_sqnr_db;
    }
    EXPECT_GE(inside, 180) << count;
    EXPECT_LT(widths / 200, 18) << count;
  }
}

TEST(Comparison, ProbabilitiesFarFromATieLeaveRoomForOnesThatAreNear) {
  const auto chance = [](float odds) { return vector_of({1 / (1 + std::exp(-odds))}); };
  std::vector<Comparison> samples(32);
  Similarity all;
  for (std::size_t i = 0; i <= samples.size(); ++i) {
    const float odds = i == samples.size() ? 0.0F : i % 2 == 0 ? 7.0F : -7.0F;
    all.add(chance(odds), chance(odds + 0.1F));
    if (i < samples.size()) samples[i].add("p", chance(odds), chance(odds + 0.1F), true);
  }
  const OutputQuality quality = qualities_of(samples).at(0);
  EXPECT_GT(quality.sqnr_db, all.sqnr_db() + 25);
  EXPECT_LT(quality.lowest_sqnr_db, all.sqnr_db());
}

TEST(Comparison, IgnoresAClassThatNeverComesUp) {
  Comparison comparison;
  for (int i = 0; i < 32; ++i) comparison.add("p", vector_of({0.999F, 0.001F}), vector_of({0.995F, 0.005F}));
  EXPECT_GT(comparison.margin_db(), 0);
}

}  // namespace
}  // namespace octile::testing
