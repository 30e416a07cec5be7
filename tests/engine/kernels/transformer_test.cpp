// Normalization, attention, and the steps that serve them.

#include <cmath>
#include <limits>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/kernels/suite.h"

namespace octile::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLowestFloat = std::numeric_limits<float>::lowest();
constexpr double kLowestHalf = -65504;

Form with_order(Form form, std::vector<int> order) {
  form.order = std::move(order);
  return form;
}

/// Rows with gaps between them, at no alignment.
Form spaced(Form form, std::int64_t length) {
  form.offset = 1;
  form.pitch = length + 3;
  return form;
}

TestProgram normalization_of(const Shape& shape, const Form& from, const std::vector<Form>& to, bool center,
                             double low = -2, double high = 4) {
  TestProgram program;
  Normalization normalization{.center = center, .epsilon = 1e-3F};
  for (std::int64_t i = 0; i < shape[1]; ++i) {
    normalization.scales.push_back(static_cast<float>(program.uniform(-1.5, 1.5)));
    normalization.biases.push_back(static_cast<float>(program.uniform(-0.5, 0.5)));
  }
  const Operand input = program.input(shape, from, low, high);
  std::vector<Operand> outputs;
  outputs.reserve(to.size());
  for (const Form& form : to) outputs.push_back(program.output(shape, form));
  program.add(std::move(normalization), {input}, std::move(outputs));
  return program;
}

TEST_P(Kernels, RowsRoundedToTheirOwnGrids) {
  for (const Shape& shape :
       std::vector<Shape>{{37, 5}, {67, 96}, {9, 197}, {13, 768}, {5, 3072}, {2, 9000}, {2203, 40}}) {
    for (const auto& [low, high] : {std::pair{-3.0, 3.0}, {-0.17, 900.0}, {0.5, 2.0}, {-2.0, -1.0}, {0.0, 0.0}}) {
      for (const bool normalizes : {false, true}) {
        if (normalizes && low != -3) continue;
        TestProgram program;
        Normalization normalization{.epsilon = 1e-5F, .normalizes = normalizes, .rounds_rows = true};
        for (std::int64_t i = 0; normalizes && i < shape[1]; ++i) {
          normalization.scales.push_back(static_cast<float>(program.uniform(0.5, 1.5)));
          normalization.biases.push_back(static_cast<float>(program.uniform(-0.5, 0.5)));
        }
        const Operand input = program.input(shape, low == 0.5 || normalizes ? kF16 : kF32, low, high);
        std::vector<Operand> outputs{program.output(shape, {.type = DataType::UInt8, .scale = 1})};
        if (normalizes) outputs.push_back(program.output(shape, kF16));
        outputs.push_back(program.output({shape[0], 2}, kF32));
        program.add(normalization, {input}, outputs);
        if (low < 0) program.add_gains();
        check(formatted("{} from {} to {}{}", shape_text(shape), low, high, normalizes ? ", normalized" : ""), program);
      }
    }
  }
}

TEST_P(Kernels, Normalization) {
  const std::vector<std::pair<Form, std::vector<Form>>> conversions{{kF16, {kS8, kF16}},  {kF32, {kShiftedU8, kF32}},
                                                                    {kF16, {kS8}},        {kF32, {kF16}},
                                                                    {kShiftedS8, {kF32}}, {kU8, {kS8, kShiftedU8}}};
  for (const Shape& shape : std::vector<Shape>{{3, 1},
                                               {37, 5},
                                               {21, 64},
                                               {67, 96},
                                               {35, 144},
                                               {9, 197},
                                               {13, 384},
                                               {11, 768},
                                               {1, 1024},
                                               {5, 1280},
                                               {2, 4096},
                                               {3, 5000}}) {
    for (const auto& [from, to] : conversions) {
      const std::string name = formatted("{} {} to {}", shape_text(shape), describe(from), describe(to[0]));
      check(name, normalization_of(shape, from, to, true));
      check(name + " by its root mean square", normalization_of(shape, from, to, false));
      check(name + " from spaced rows", normalization_of(shape, spaced(from, shape[1]), to, true));
      if (is_8bit(to[0].type)) {
        TestProgram program = normalization_of(shape, from, to, true);
        program.add_gains();
        check(name + " with gains", program);
      }
      std::vector<Form> last_spaced = to;
      last_spaced.back() = spaced(to.back(), shape[1]);
      check(name + " to spaced rows", normalization_of(shape, from, last_spaced, true));
    }
  }
  check("more rows than warps", normalization_of({26003, 40}, kF16, {kS8}, true));
  check("a mean far above the deviation", normalization_of({4, 768}, kF32, {kF32}, true, 29, 31));
  check("squares beyond float16", normalization_of({4, 768}, kF16, {kF16}, true, -3e4, 3e4));
}

TEST_P(Kernels, MatrixProducts) {
  const std::vector<std::array<Form, 3>> types{
      {kF32, kF32, kF32}, {kF16, kF16, kF32}, {kF32, kF16, kF16}, {kShiftedU8, kS8, {DataType::Int8, 3, 0.4137F}}};
  for (const auto& [rows, depth, columns] : std::vector<std::array<std::int64_t, 3>>{
           {1, 1, 1}, {1, 70, 33}, {67, 5, 1}, {64, 32, 64}, {70, 45, 131}, {12, 200, 20}}) {
    for (const auto& [left, right, result] : types) {
      const std::string name = formatted("{}x{}x{} {} by {}", rows, depth, columns, describe(left), describe(right));
      TestProgram dense;
      dense.add(MatrixProduct{}, {dense.input({1, 2, rows, depth}, left), dense.input({1, 2, depth, columns}, right)},
                {dense.output({1, 2, rows, columns}, result)});
      check(name, dense);

      TestProgram strided;
      const Operand a = strided.input({2, 1, rows, depth}, spaced(left, depth));
      const Operand b = strided.input({1, 3, depth, columns}, with_order(right, {0, 3, 1, 2}));
      strided.add(MatrixProduct{}, {broadcast(a, {2, 3, rows, depth}), broadcast(b, {2, 3, depth, columns})},
                  {strided.output({2, 3, rows, columns}, with_order(result, {0, 3, 1, 2}))});
      check(name + " transposed and broadcast", strided);

      TestProgram turned;
      const Operand shared = turned.input({2, 1, depth, columns}, with_order(right, {0, 1, 3, 2}));
      turned.add(MatrixProduct{},
                 {turned.input({2, 5, rows, depth}, with_order(left, {0, 1, 3, 2})),
                  broadcast(shared, {2, 5, depth, columns})},
                 {turned.output({2, 5, rows, columns}, result)});
      check(name + " both transposed, one for all heads", turned);
    }
  }
}

struct AttentionCase {
  Shape queries;  ///< B x H x Lq x D
  std::int64_t keys = 0;
  Form output = kF16;
  bool packed = false;  ///< Q, K and V are slices of one B x L x 3 x H x D tensor.
  Shape mask;           ///< Empty for none.
  Form mask_form = kF32;
  std::vector<double> mask_pattern;  ///< Empty for random values.
  double magnitude = 2;              ///< Of Q, K and V.
  std::optional<int> diagonal;
  std::int64_t sharing_heads = 1;
  std::int64_t value_depth = 0;  ///< 0 for that of the queries.
};

std::vector<Operand> attention_inputs(TestProgram& program, const AttentionCase& test, const Form& form) {
  const Shape& q = test.queries;
  const auto input = [&](const Shape& shape, const Form& stored) {
    return program.input(shape, stored, -test.magnitude, test.magnitude);
  };
  if (!test.packed) {
    const Shape keys{q[0], q[1] / test.sharing_heads, test.keys, q[3]};
    const Shape values{keys[0], keys[1], keys[2], test.value_depth > 0 ? test.value_depth : q[3]};
    const auto rows = [&](std::int64_t depth) {
      Form padded = form;
      if (depth % 4 != 0) padded.pitch = round_up(depth, 8);
      return padded;
    };
    return {input(q, rows(q[3])), input(keys, with_order(rows(q[3]), {0, 2, 1, 3})), input(values, rows(values[3]))};
  }
  std::vector<Operand> parts(3, input({q[0], 3 * q[1], q[2], q[3]}, with_order(form, {0, 2, 1, 3})));
  for (std::int64_t i = 0; i < 3; ++i) {
    parts[i].shape = q;
    parts[i].offset = i * q[1] * q[3];
  }
  return parts;
}

TestProgram attention_of(const AttentionCase& test, const Form& form) {
  TestProgram program;
  // A kernel may round the softmax to Float16 before it multiplies.
  if (form.type == DataType::Float16) program.allow_error(1e-3);
  const Shape& q = test.queries;
  std::vector<Operand> inputs = attention_inputs(program, test, form);
  if (!test.mask.empty()) {
    const Operand mask = program.input(test.mask, test.mask_form);
    if (!test.mask_pattern.empty()) program.fill(mask, test.mask_pattern);
    inputs.push_back(broadcast(mask, {test.mask[0] > 1 ? test.mask[0] : q[0], q[1], q[2], test.keys}));
  }
  const Form output = test.packed ? with_order(test.output, {0, 2, 1, 3}) : test.output;
  const Operand result = program.output({q[0], q[1], q[2], inputs[2].shape[3]}, output);
  program.add(Attention{1 / std::sqrt(static_cast<float>(q[3])), test.diagonal}, std::move(inputs), {result});
  return program;
}

/// The mask of one sequence of which the tokens from `first` to `last` count.
std::vector<double> padding(std::int64_t length, std::int64_t first, std::int64_t last, double hidden) {
  std::vector<double> mask(length, hidden);
  std::fill(mask.begin() + first, mask.begin() + last + 1, 0);
  return mask;
}

std::vector<double> causal(std::int64_t length) {
  std::vector<double> mask;
  for (std::int64_t row = 0; row < length; ++row) {
    std::ranges::copy(padding(length, 0, row, -kInfinity), std::back_inserter(mask));
  }
  return mask;
}

std::vector<std::pair<std::string, AttentionCase>> attention_cases() {
  return {
      {"one token", {{2, 3, 1, 32}, 1, kF16, true}},
      {"one query", {{2, 2, 1, 64}, 77, kF32}},
      {"one key", {{1, 2, 19, 64}, 1}},
      {"197 tokens", {{1, 2, 197, 64}, 197, kS8, true}},
      {"128 tokens", {{2, 2, 128, 64}, 128, kShiftedU8, true}},
      {"heads of 8", {{2, 3, 21, 8}, 21, kS8, true}},
      {"heads of 32", {{2, 3, 49, 32}, 49, kF16, true}},
      {"heads of 80", {{1, 2, 65, 80}, 65, kShiftedS8, true}},
      {"heads of 128", {{1, 2, 33, 128}, 130, kF32}},
      {"heads of 36", {{2, 3, 70, 36}, 70, kS8, true}},
      {"heads of 1", {{1, 2, 19, 1}, 33}},
      {"heads of 37", {{2, 2, 19, 37}, 67, kShiftedU8}},
      {"heads of 70", {{1, 2, 35, 70}, 20, kF32}},
      {"heads of 160", {{1, 2, 130, 160}, 77}},
      {"heads of 256", {{1, 2, 70, 256}, 70, kS8, true}},
      {"causal", {.queries = {2, 2, 300, 64}, .keys = 300, .packed = true, .diagonal = 0}},
      {"causal after earlier keys", {.queries = {1, 2, 75, 32}, .keys = 145, .diagonal = 70}},
      {"causal with few keys", {.queries = {1, 2, 140, 128}, .keys = 67, .diagonal = 0}},
      {"causal with many keys", {.queries = {1, 1, 17, 200}, .keys = 200, .diagonal = 1}},
      {"causal with a mask", {.queries = {2, 1, 66, 32}, .keys = 66, .mask = {2, 1, 1, 66}, .diagonal = 0}},
      {"shared keys", {.queries = {2, 6, 50, 64}, .keys = 70, .mask = {1, 6, 50, 70}, .sharing_heads = 3}},
      {"wider values", {.queries = {2, 3, 49, 16}, .keys = 70, .mask = {1, 3, 49, 70}, .value_depth = 64}},
      {"much wider values", {.queries = {1, 2, 20, 32}, .keys = 130, .output = kS8, .value_depth = 128}},
      {"narrower values", {.queries = {1, 2, 70, 96}, .keys = 70, .diagonal = 0, .value_depth = 36}},
      {"one query and narrower values", {.queries = {2, 2, 1, 64}, .keys = 33, .value_depth = 7}},
      {"many keys", {{1, 1, 17, 32}, 1031}},
      {"an unaligned output", {{1, 2, 18, 24}, 40, spaced(kS8, 24)}},
      {"an unaligned float output", {{1, 2, 18, 24}, 40, spaced(kF16, 24)}},
      {"scores beyond float16", {.queries = {1, 1, 20, 64}, .keys = 70, .magnitude = 300}},
      {"a bias for each head", {{2, 3, 49, 32}, 49, kS8, true, {1, 3, 49, 49}}},
      {"masks in turn", {{6, 2, 25, 32}, 25, kS8, true, {3, 2, 25, 25}}},
      {"wide heads with a mask", {{1, 2, 70, 128}, 150, kF16, false, {1, 1, 70, 150}}},
      {"many heads", {{30, 31, 9, 16}, 70}},
      {"many causal heads", {.queries = {13, 12, 200, 8}, .keys = 200, .diagonal = 0}},
      {"a float16 bias", {{2, 2, 20, 64}, 67, kF16, false, {2, 2, 20, 67}, with_order(kF16, {3, 1, 2, 0})}},
      {"a mask of queries", {{1, 2, 20, 32}, 35, kF16, false, {1, 1, 20, 1}}},
      {"a random mask of keys", {{3, 2, 66, 64}, 66, kS8, true, {3, 1, 1, 66}}},
      {"padding", {{2, 2, 128, 64}, 128, kS8, true, {2, 1, 1, 128}, kF32, padding(256, 0, 140, kLowestFloat)}},
      {"float16 padding", {{1, 2, 37, 32}, 37, kF16, true, {1, 1, 1, 37}, kF16, padding(37, 0, 8, kLowestHalf)}},
      {"padding first", {{1, 1, 9, 64}, 301, kF16, false, {1, 1, 1, 301}, kF32, padding(301, 270, 300, -kInfinity)}},
      {"a causal mask", {{2, 1, 131, 32}, 131, kF16, true, {1, 1, 131, 131}, kF32, causal(131)}},
      {"rows that see nothing", {{1, 2, 9, 64}, 70, kShiftedU8, false, {1, 1, 9, 1}, kF32, {0, -kInfinity}}},
      {"rows of the lowest float", {{1, 2, 9, 64}, 70, kF16, false, {1, 1, 9, 1}, kF32, {0, kLowestFloat}}},
  };
}

TEST_P(Kernels, AttentionInFloat16) {
  for (const auto& [name, test] : attention_cases()) check(name, attention_of(test, kF16));
}

TEST_P(Kernels, AttentionInFloat32) {
  for (const auto& [name, test] : attention_cases()) check(name, attention_of(test, kF32));
}

TEST_P(Kernels, ComparingAndKeeping) {
  using enum Elementwise::Op;
  const Form truth{.type = DataType::UInt8, .scale = 1};
  for (const Shape& shape : std::vector<Shape>{{3, 37}, {4, 256}}) {
    for (const Form& form : {kF32, kF16}) {
      for (const Elementwise::Op op : {Equal, Less}) {
        TestProgram program;
        const Operand left = program.input(shape, form);
        const Operand right = program.input({1, shape[1]}, kF32);
        program.fill(left, {0, 1, -kInfinity, -2.5, kInfinity, std::numeric_limits<double>::quiet_NaN(), -0.0});
        program.fill(right, {0, 1, -kInfinity, 0.5, kInfinity});
        program.add(Elementwise{op}, {left, broadcast(right, shape)}, {program.output(shape, truth)});
        program.require_exact();
        check(formatted("{} {} {}", op == Equal ? "equal" : "less", describe(form), shape_text(shape)), program);
      }
      TestProgram program;
      const Operand values = program.input(shape, form);
      const Operand condition = program.input({1, shape[1]}, truth);
      program.fill(values, {1.5, -kInfinity, std::numeric_limits<double>::quiet_NaN(), -7, kLowestHalf});
      program.fill(condition, {1, 0, 0});
      program.add(Elementwise{Keep}, {values, broadcast(condition, shape)}, {program.output(shape, form)});
      program.require_exact();
      check(formatted("keep {} {}", describe(form), shape_text(shape)), program);
    }
  }
}

TEST_P(Kernels, CopyingWideIntegers) {
  for (const DataType type : {DataType::Int32, DataType::Int64}) {
    for (const Shape& shape : std::vector<Shape>{{3, 37}, {4, 256}}) {
      for (const std::vector<int>& order : std::vector<std::vector<int>>{{0, 1}, {1, 0}}) {
        TestProgram program;
        const Operand input = program.input(shape, with_order({type}, order));
        program.fill(input, {0, 1, -1, 30521, 0x1p24 + 1, 0x1p24 + 3, type == DataType::Int64 ? -0x1p40 : -0x1p31});
        program.add(Elementwise{}, {input}, {program.output(shape, kF32)});
        program.require_exact();
        check(formatted("{} {}", type_name(type), shape_text(shape)), program);
      }
    }
  }
}

}  // namespace
}  // namespace octile::testing
