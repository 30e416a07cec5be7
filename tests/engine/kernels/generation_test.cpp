// Products with packed weights, attention over a cache, and sampling.

#include <cmath>
#include <cstring>
#include <numeric>

#include "core/error.h"
#include "core/hash.h"
#include "core/tensors.h"
#include "engine/kernels/suite.h"

namespace octile::testing {
namespace {

const Form kPositions{.type = DataType::Int32};

std::vector<float> random_floats(TestProgram& program, std::int64_t count, double low, double high) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(program.uniform(low, high));
  return values;
}

struct PackedCase {
  std::int64_t rows = 1;
  std::int64_t depth = 64;
  std::vector<std::int64_t> parts{40};
  int block = 32;
  bool zero_points = false;
  bool gated = false;
  bool residual = false;
  std::optional<bool> centered;  ///< Without a value there is no normalization.
  double shift_range = 1;
  Activation activation;
  double input_range = 3;
  Form input = kF32;
  Form output = kF32;
};

PackedMatrix random_matrix(TestProgram& program, const PackedCase& of, std::int64_t rows, int bits) {
  const std::int64_t blocks = ceil_div(of.depth, of.block);
  const auto bytes = [&](const Shape& shape, double end) {
    return cast(Tensor::from(shape, random_floats(program, element_count(shape), 0, end)), DataType::UInt8);
  };
  const double scale = std::ldexp(4 / std::sqrt(static_cast<double>(of.depth)), -bits);
  PackedMatrix matrix{bytes({rows, blocks, of.block * bits / 8}, 256),
                      Tensor::from({rows, blocks}, random_floats(program, rows * blocks, -scale, scale))};
  std::ranges::fill(matrix.scales.values<float>().first(rows > 1 ? blocks + 1 : 0), 0.0F);
  if (of.zero_points) matrix.zero_points = bytes({rows, blocks}, 1 << bits);
  matrix.hash = hash_tensor(matrix.levels, hash_tensor(matrix.scales, of.zero_points ? 1 : 0));
  return matrix;
}

TestProgram packed_program(const PackedCase& of, int bits, bool coarse) {
  TestProgram program;
  const std::int64_t columns = std::reduce(of.parts.begin(), of.parts.end());
  PackedProduct product{
      .bits = bits, .block = of.block, .coarse = coarse, .activation = of.activation, .gated = of.gated};
  product.factors = random_floats(program, columns, 0.5, 1);
  product.bias = random_floats(program, columns, -of.input_range / 8, of.input_range / 8);
  for (const std::int64_t rows : of.parts) product.parts.push_back(random_matrix(program, of, rows, bits));
  if (of.centered)
    product.normalization = {*of.centered, 1e-5F, random_floats(program, of.depth, 0.5, 2),
                             random_floats(program, of.depth, -of.shift_range, of.shift_range)};
  const Shape shape{of.rows, of.gated ? columns / 2 : columns};
  std::vector<Operand> inputs{program.input({of.rows, of.depth}, of.input, -of.input_range / 2, of.input_range)};
  if (of.residual) inputs.push_back(program.input(shape, of.input));
  program.add(std::move(product), inputs, {program.output(shape, of.output)});
  // Rounding inputs to 8 bits, or else them and the weights to 11.
  program.allow_error(coarse ? 1.5e-2 : 1.5e-3);
  return program;
}

const std::vector<PackedCase> kPackedCases{
    {},
    {.depth = 16, .parts = {1}, .block = 16},
    {.rows = 2, .depth = 100, .parts = {33, 7, 9}, .zero_points = true, .centered = true},
    {.rows = 3,
     .depth = 520,
     .parts = {70, 70},
     .block = 64,
     .gated = true,
     .centered = false,
     .shift_range = 0,
     .activation = {Activation::Kind::Silu, 1}},
    {.rows = 7, .depth = 2200, .parts = {21}, .block = 128, .zero_points = true, .residual = true},
    {.rows = 13, .depth = 80, .parts = {130}, .block = 16, .zero_points = true, .activation = {Activation::Kind::Gelu}},
    {.rows = 45,
     .depth = 600,
     .parts = {37, 37},
     .gated = true,
     .residual = true,
     .centered = true,
     .activation = relu()},
    {.rows = 300, .depth = 96, .parts = {50}, .block = 256, .zero_points = true},
    {.depth = 17000, .parts = {18}, .centered = false},
    {.depth = 25000, .parts = {3}},
    {.depth = 70, .zero_points = true},
    {.depth = 2200, .parts = {33, 7, 9}, .block = 128, .zero_points = true, .residual = true, .centered = true},
    {.depth = 4104, .parts = {70, 70}, .gated = true, .residual = true, .activation = {Activation::Kind::Silu, 1}},
    {.depth = 1400, .parts = {9000}, .block = 16, .zero_points = true},
    {.depth = 200, .residual = true, .input = {.type = DataType::Float32, .offset = 3}, .output = kF16},
    {.depth = 520, .residual = true, .centered = false, .input = kF16},
    {.depth = 2312, .parts = {20, 20}, .gated = true, .centered = false, .shift_range = 0, .input_range = 40},
    {.centered = true, .shift_range = 0},
    {.input = kShiftedU8},
    {.input_range = 1e9},
    {.input_range = 1e-9},
    {.rows = 5, .input_range = 1e9},
    {.rows = 33, .input_range = 1e-9},
    {.rows = 4,
     .depth = 70,
     .residual = true,
     .input = {.type = DataType::Float32, .pitch = 77, .offset = 3},
     .output = {.type = DataType::Float32, .pitch = 45, .offset = 1}},
    {.rows = 9, .residual = true, .centered = true, .input = kF16, .output = kF16},
    {.rows = 2, .input = kShiftedU8},
};

TEST_P(Kernels, PackedProducts) {
  for (std::size_t i = 0; i < kPackedCases.size(); ++i) {
    for (const int bits : {4, 8}) {
      for (const bool coarse : {false, true})
        check(formatted("case {}, {} bits{}", i, bits, coarse ? ", coarse" : ""),
              packed_program(kPackedCases[i], bits, coarse));
    }
  }
}

struct CacheCase {
  std::int64_t heads = 4;
  std::int64_t cached_heads = 2;
  std::int64_t depth = 64;
  std::int64_t past = 70;  ///< Of the first sequence. The second has a third of it.
  std::int64_t tokens = 1;
  std::int64_t angles = 0;
  bool interleaved = false;
  float cap = 0;
  std::int64_t window = 0;
  bool biases = false;
  Form form = kF32;
};

/// Writes a past, and then attends as a decoder does, in a cache that is otherwise full of garbage.
TestProgram cache_program(const CacheCase& of, int bits) {
  TestProgram program;
  const std::int64_t length = of.past + of.tokens;
  CacheForm form{.bits = bits, .interleaved = of.interleaved};
  if (of.angles > 0)
    form.rotation = Tensor::from({length, 2 * of.angles}, random_floats(program, length * 2 * of.angles, -1, 1));
  const Operand cache =
      program.scratch({2, of.cached_heads, round_up(length, kCacheGranule), form.entry_bytes(of.depth)}, kU8);
  Form by_token = of.form;
  by_token.order = {0, 2, 1, 3};
  const auto write = [&](std::int64_t count, std::int64_t first, std::int64_t other_first) {
    const Operand positions = program.input({2, count}, kPositions);
    std::vector<double> numbers(2 * count);
    std::iota(numbers.begin(), numbers.begin() + count, first);
    std::iota(numbers.begin() + count, numbers.end(), other_first);
    program.fill(positions, numbers);
    const Shape shape{2, of.cached_heads, count, of.depth};
    Operand receipt = program.scratch({2, count}, kPositions);
    program.add(CacheWrite{form}, {positions, cache, program.input(shape, by_token), program.input(shape, of.form)},
                {receipt});
    return receipt;
  };
  if (of.past > 0) write(of.past, 0, 0);
  const Operand positions = write(of.tokens, of.past, of.past / 3);
  CachedAttention attention{form, 0.5F / std::sqrt(static_cast<float>(of.depth)), of.cap, of.window};
  if (of.biases) attention.biases = Tensor::from({of.heads, length}, random_floats(program, of.heads * length, -2, 2));
  const Shape shape{2, of.heads, of.tokens, of.depth};
  program.add(std::move(attention), {positions, cache, program.input(shape, by_token)},
              {program.output(shape, by_token)});
  // A value at a tie may get the other level.
  program.allow_error(bits == 8 ? 5e-3 : 1e-4);
  return program;
}

TEST_P(Kernels, CachedAttention) {
  const std::vector<CacheCase> cases{
      {},
      {.past = 0},
      {.past = 0, .tokens = 37, .angles = 32},
      {.heads = 9, .cached_heads = 3, .past = 600, .angles = 32},
      {.heads = 3, .cached_heads = 3, .depth = 80, .tokens = 5, .angles = 10, .biases = true},
      {.heads = 30, .cached_heads = 1, .depth = 6, .tokens = 9, .angles = 2, .interleaved = true, .cap = 0.7F},
      {.depth = 128, .tokens = 70, .angles = 16, .window = 45, .biases = true},
      {.heads = 2, .depth = 256, .past = 130, .angles = 128, .interleaved = true, .window = 3},
      {.depth = 24, .tokens = 2, .angles = 8, .form = kF16},
  };
  for (std::size_t i = 0; i < cases.size(); ++i) {
    for (const int bits : {8, 16, 32}) check(formatted("case {}, {} bits", i, bits), cache_program(cases[i], bits));
  }
}

TEST_P(Kernels, Sampling) {
  std::vector<Draw> draws{{},         {1},       {0.3F},           {1, 1, 1},  {1, 1, 5},
                          {3, 1, 40}, {1, 0.9F}, {0.7F, 0.5F, 20}, {1, 1e-6F}, {2, 1, 1 << 20},
                          {50, 0.3F}};
  std::ranges::copy(std::vector(draws), std::back_inserter(draws));
  for (std::size_t i = 0; i < draws.size(); ++i)
    std::tie(draws[i].last_position, draws[i].seed) = std::pair(20, 977 * i);
  const std::int64_t rows = std::ssize(draws);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(draws));
  for (const std::int64_t tokens : {3, 300, 20011}) {
    TestProgram program;
    const Operand logits = program.input({rows, tokens}, {.type = DataType::Float32, .pitch = tokens + 3}, -8, 8);
    if (tokens == 3) program.fill(logits, {2, NAN, 2, -INFINITY, NAN, -INFINITY, 1, 0.5, 1.5, 1});
    const Operand suppressed = program.input({tokens}, kU8);
    program.fill(suppressed, {0, 0, 0, 1, 0, 0, 1});
    const Operand settings = program.input({rows, sizeof(Draw)}, kU8);
    std::vector<double> numbers;
    for (const std::byte byte : bytes) numbers.push_back(static_cast<double>(byte));
    program.fill(settings, numbers);
    const Operand recent = program.output({rows, kRecentTokens}, kPositions);
    program.add(Sampling{}, {program.input({rows, 1}, kPositions, 0, 30), logits, suppressed, settings, recent},
                {program.output({rows, 1}, {.type = DataType::Int64}), program.output({rows, 1}, kPositions)});
    program.require_exact();
    check(formatted("{} tokens", tokens), program);
  }
}

}  // namespace
}  // namespace octile::testing
