// Every step but the convolution.

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/kernels/suite.h"

namespace octile::testing {
namespace {

struct Conversion {
  Form from;
  Form to;
};

std::vector<Conversion> conversions() {
  return {{kU8, kU8},   {kS8, kS8}, {kShiftedU8, kShiftedS8}, {kShiftedS8, kF32}, {kF32, kS8}, {kF32, kF32},
          {kF16, kF16}, {kU8, kF16}};
}

/// The same, but never from a grid to itself, where means and blends often fall exactly between two levels.
std::vector<Conversion> regridding_conversions() {
  std::vector<Conversion> all = conversions();
  for (Conversion& conversion : all) conversion.to.scale = 0.0203719F;
  return all;
}

std::string name_of(const Conversion& conversion, const Shape& shape) {
  return formatted("{} from {} to {}", shape_text(shape), describe(conversion.from), describe(conversion.to));
}

Form ordered(Form form, std::vector<int> order) {
  form.order = std::move(order);
  return form;
}

/// A slice of the channels of a wider NHWC tensor, aligned to nothing.
Form unaligned(Form form, std::int64_t channels) {
  form.offset = 3;
  form.pitch = channels + 5;
  return channels_last(form, channels);
}

TestProgram one_step(const Operation& operation, const Shape& input, const Shape& output, const Conversion& forms) {
  TestProgram program;
  const Operand source = program.input(input, forms.from);
  program.add(operation, {source}, {program.output(output, forms.to)});
  return program;
}

/// Aligned and unaligned NHWC layouts.
std::vector<Conversion> pixel_layouts(const Conversion& types, std::int64_t channels) {
  return {{channels_last(types.from, channels), channels_last(types.to, channels)},
          {unaligned(types.from, channels), unaligned(types.to, channels)}};
}

TEST_P(Kernels, Pooling) {
  struct Case {
    Shape input;
    Window window;
    int far_pad = 0;
  };
  for (const auto& [input, window, far_pad] :
       std::vector<Case>{{{2, 64, 14, 15}, square(3, 2), 1},
                         {{1, 19, 8, 8}, square(2, 2)},
                         {{1, 24, 8, 10}, {{3, 3}, {2, 2}}, 1},
                         {{1, 3, 9, 7}, square(5), 2},
                         {{1, 80, 9, 11}, {{2, 3}, {1, 2}, {2, 2}, {1, 0}}, 1},
                         {{3, 272, 7, 7}, {.kernel = {7, 7}}},
                         {{1, 16, 40, 33}, {.kernel = {40, 33}}},
                         {{5, 40, 14, 14}, {.kernel = {14, 14}}},
                         {{2, 48, 23, 23}, {.kernel = {23, 23}}},
                         {{2, 32, 9, 9}, square(3), 1},
                         {{1, 130, 2, 41}, square(3), 1},
                         {{3, 20, 35, 34}, {{33, 33}, {3, 3}, {1, 1}, {2, 2}}, 2}}) {
    const Shape output{input[0], input[1], window_outputs(window, 0, input[2], far_pad),
                       window_outputs(window, 1, input[3], far_pad)};
    for (const Pooling& pooling : {Pooling{Pooling::Kind::Max, window}, Pooling{Pooling::Kind::Average, window},
                                   Pooling{Pooling::Kind::Average, window, true}}) {
      const bool maximum = pooling.kind == Pooling::Kind::Max;
      for (const Conversion& types : maximum ? conversions() : regridding_conversions()) {
        for (const Conversion& forms : pixel_layouts(types, input[1])) {
          check(formatted("{} of {}, counting padding: {}", maximum ? "max" : "mean", name_of(forms, input),
                          pooling.count_padding),
                one_step(pooling, input, output, forms));
        }
      }
    }
  }
}

TEST_P(Kernels, CopiesBetweenLayouts) {
  for (const Shape& shape : std::vector<Shape>{{2, 3, 17, 23}, {1, 64, 9, 8}, {2, 37, 5, 7}, {1, 1, 1, 1}}) {
    const std::int64_t channels = shape[1];
    for (const auto& [from, to] : conversions()) {
      Form tight = to;
      tight.pitch = round_up(channels, 4);
      for (const Conversion& forms :
           std::vector<Conversion>{{from, to},
                                   {from, channels_last(to, channels)},
                                   {from, channels_last(tight, channels)},
                                   {channels_last(from, channels), to},
                                   {unaligned(from, channels), unaligned(to, channels)},
                                   {ordered(from, {3, 1, 0, 2}), ordered(to, {2, 0, 3, 1})}}) {
        check(name_of(forms, shape), one_step(Elementwise{}, shape, shape, forms));
      }
    }
  }
}

TEST_P(Kernels, CopiesOfAnyRank) {
  for (const auto& [shape, order] :
       std::vector<std::pair<Shape, std::vector<int>>>{{{}, {}},
                                                       {{100003}, {0}},
                                                       {{37, 35, 448}, {1, 0, 2}},
                                                       {{301, 130}, {1, 0}},
                                                       {{1, 2, 3, 3, 20, 21}, {0, 1, 4, 2, 5, 3}},
                                                       {{2, 3, 2, 3, 2, 3, 2, 5}, {7, 5, 3, 1, 6, 4, 2, 0}}}) {
    for (const auto& [from, to] : conversions()) {
      check(name_of({from, to}, shape), one_step(Elementwise{}, shape, shape, {from, ordered(to, order)}));
    }
  }
}

TEST_P(Kernels, CopiesEveryOtherElement) {
  const Shape shape{50, 29, 1};
  for (auto [from, to] : conversions()) {
    from.pitch = 2;
    from.offset = 1;
    to.pitch = 3;
    check(name_of({from, to}, shape), one_step(Elementwise{}, shape, shape, {from, to}));
  }
}

TEST_P(Kernels, ShufflesOfChannels) {
  for (const std::int64_t half : {8, 9, 16, 58}) {
    for (const Form& form : {kU8, kShiftedS8, kF16, kF32}) {
      const Shape shape{300, 2, half};
      const Form pairs = ordered(form, {0, 2, 1});
      check(name_of({form, pairs}, shape), one_step(Elementwise{}, shape, shape, {form, pairs}));
      check(name_of({pairs, form}, shape), one_step(Elementwise{}, shape, shape, {pairs, form}));
    }
  }
}

TEST_P(Kernels, LogarithmsOfAnySize) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  TestProgram program;
  const Operand source = program.input({40}, kF32);
  program.fill(source, {-kInfinity, -1, 0, 1e-42, 1e-30, 0.7071, 0.7072, 0.9999, 1, 1.4142, 1.4143, 3e38, kInfinity,
                        std::nan("")});
  program.add(Elementwise{.activation{Activation::Kind::Log}}, {source}, {program.output({40}, kF32)});
  check("logarithms", program);
}

TEST_P(Kernels, QuantizationRoundsTiesToEvenAndSaturates) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const Form& to :
       {Form{DataType::Int8, 0, 0.5F}, Form{DataType::UInt8, 3, 0.5F}, Form{DataType::Int8, -5, 0.5F}}) {
    TestProgram program;
    const Operand source = program.input({131}, kF32);
    program.fill(source, {0.25, 0.75, 1.25, -0.25, -0.75, -1.25, 63.75, -64.25, 200, -200, 3e9, -3e9, 1e30, kInfinity,
                          -kInfinity});
    program.add(Elementwise{}, {source}, {program.output({131}, to)});
    program.require_exact();
    check(describe(to), program);
  }
}

TEST_P(Kernels, ElementwiseActivations) {
  const Shape shape{3, 1111};
  for (const Activation& activation : sample_activations()) {
    const bool positive = activation.kind == Activation::Kind::Log || activation.kind == Activation::Kind::Sqrt;
    for (const Conversion& forms : std::vector<Conversion>{{kF32, kF32}, {positive ? kU8 : kS8, kShiftedU8}}) {
      TestProgram program;
      const Operand source = program.input(shape, forms.from, positive ? 0.001 : -9, 9);
      program.add(Elementwise{.activation = activation}, {source}, {program.output(shape, forms.to)});
      check(formatted("activation {} of {}", static_cast<int>(activation.kind), name_of(forms, shape)), program);
    }
  }
}

TEST_P(Kernels, SaturatingActivationsOfHugeValues) {
  using enum Activation::Kind;
  for (const Activation& activation :
       std::vector<Activation>{{Sigmoid}, {Silu, 1}, {Silu, 1.6F, 0.07F}, {Tanh}, {Gelu}, {Erf}}) {
    TestProgram program;
    const Operand source = program.input({40}, kF32);
    program.fill(source, {-1e30, -200, -89, -20, 0, 20, 89, 200, 1e4});
    program.add(Elementwise{.activation = activation}, {source}, {program.output({40}, kF32)});
    check(formatted("activation {}", static_cast<int>(activation.kind)), program);
  }
}

TEST_P(Kernels, BinaryOperations) {
  using enum Elementwise::Op;
  const Shape shape{2, 35, 6, 7};
  for (const Elementwise::Op op : {Add, Sub, Mul, Div, Max, Min, Pow}) {
    for (const Conversion& types : conversions()) {
      for (const Shape& other : std::vector<Shape>{shape, {2, 35, 1, 1}, {1, 1, 6, 7}, {1, 1, 1, 1}}) {
        TestProgram program;
        const bool positive = op == Div || op == Pow;
        const Operand a = program.input(shape, channels_last(op == Pow ? kF32 : types.from, 35), positive ? 0.1 : -3);
        const Operand b = other == shape && !positive ? program.input(other, channels_last(kShiftedS8, 35))
                                                      : program.input(other, kF32, positive ? 0.5 : -3);
        program.add(Elementwise{op, op == Add ? relu() : Activation{}}, {a, broadcast(b, shape)},
                    {program.output(shape, channels_last(types.to, 35))});
        check(formatted("op {} of {} and {}", static_cast<int>(op), name_of(types, shape), shape_text(other)), program);
      }
    }
  }
}

TEST_P(Kernels, BinaryOperationsOnAlignedBytes) {
  using enum Elementwise::Op;
  const Shape shape{3, 48, 6, 7};
  for (const Elementwise::Op op : {Add, Mul, Max}) {
    for (const Form& to : {kS8, kU8, kF32}) {
      for (const Shape& other : std::vector<Shape>{shape, {3, 48, 1, 1}}) {
        TestProgram program;
        const Operand a = program.input(shape, channels_last(kU8, 64));
        const Operand b = program.input(other, channels_last(kShiftedS8, 48));
        program.add(Elementwise{op, op == Add ? relu() : Activation{}}, {a, broadcast(b, shape)},
                    {program.output(shape, channels_last(to, op == Mul ? 51 : 48))});
        check(formatted("op {} with {} to {}", static_cast<int>(op), shape_text(other), describe(to)), program);
      }
    }
  }
}

TEST_P(Kernels, StepsThatDoNotNeedEachOther) {
  using enum Elementwise::Op;
  for (const Form& form : {kF16, kShiftedS8, kF32}) {
    TestProgram program;
    for (const std::int64_t width : {7, 301, 1, 50, 12}) {
      const Shape shape{3, 32, 5, width};
      const auto input = [&] { return program.input(shape, channels_last(form, 32)); };
      const Operand output = program.output(shape, channels_last(form, 32));
      if (width % 2 == 0) {
        program.add(Elementwise{}, {input()}, {output});
      } else {
        program.add(Elementwise{Mul, {}, {{Add, relu()}}},
                    {input(), broadcast(program.input({1, 32, 1, 1}, kF32), shape), input()}, {output});
      }
    }
    check(describe(form), program);
  }
}

TEST_P(Kernels, SumsThatAreKeptAndRounded) {
  for (const Shape& shape : std::vector<Shape>{{3, 48, 5, 7}, {2, 20, 9, 3}, {2, 80, 43, 41}}) {
    for (const Form& form : {kF16, kF32}) {
      TestProgram program;
      const Operand sum = program.output(shape, form);
      program.add(Elementwise{Elementwise::Op::Add}, {program.input(shape, kS8), program.input(shape, form)}, {sum});
      program.add(Elementwise{}, {sum}, {program.output(shape, kShiftedS8)});
      program.add(Elementwise{Elementwise::Op::Mul}, {sum, sum}, {program.output(shape, kS8)});
      check(formatted("{} {}", shape_text(shape), describe(form)), program);
    }
  }
}

TEST_P(Kernels, ChainsOfOperations) {
  using enum Elementwise::Op;
  const Activation silu{Activation::Kind::Silu, 1};
  for (const Shape& shape :
       std::vector<Shape>{{2, 32, 9, 7}, {3, 35, 2, 3}, {1, 3, 11, 13}, {1, 80, 1, 1}, {1, 1, 1, 1}}) {
    for (const Conversion& types : regridding_conversions()) {
      for (const Conversion& forms : {pixel_layouts(types, shape[1])[0], pixel_layouts(types, shape[1])[1], types}) {
        const auto add = [&](const std::string& name, const Elementwise& chain, const std::vector<Shape>& others) {
          TestProgram program;
          std::vector<Operand> inputs{program.input(shape, forms.from)};
          for (const Shape& other : others) {
            const Form form = other == shape ? channels_last(kF16, shape[1]) : kF32;
            inputs.push_back(broadcast(program.input(other, form, 0.5, 1.5), shape));
          }
          program.add(chain, inputs, {program.output(shape, forms.to)});
          check(name + " of " + name_of(forms, shape), program);
        };
        const Shape channels{1, shape[1], 1, 1};
        add("scale, shift and Relu", {Mul, {}, {{Add, relu()}}}, {channels, channels});
        add("a gate", {Copy, silu, {{Mul}, {Div}}}, {shape, {shape[0], shape[1], 1, 1}});
        add("all inputs", {Sub, relu(), {{Add, {}, true}, {Pow}, {Min, silu}}},
            {{1, 1, 1, 1}, shape, {1, 1, shape[2], shape[3]}, channels, shape});
      }
    }
  }
}

TEST_P(Kernels, ScalesGatesAndResiduals) {
  using enum Elementwise::Op;
  const Activation leaky{Activation::Kind::LeakyRelu, 0.1F};
  for (const Shape& shape : std::vector<Shape>{{3, 48, 5, 7}, {2, 20, 9, 3}, {1, 301, 9, 10}, {2, 80, 83, 81}}) {
    const Shape channels{1, shape[1], 1, 1};
    const Shape gates{shape[0], shape[1], 1, 1};
    for (const Conversion& types :
         std::vector<Conversion>{{kShiftedU8, kS8}, {kS8, kShiftedU8}, {kF16, kShiftedU8}, {kF32, kF16}, {kF32, kS8}}) {
      const auto add = [&](const std::string& name, const Elementwise& chain, const std::vector<Shape>& shapes) {
        TestProgram program;
        std::vector<Operand> inputs;
        inputs.reserve(shapes.size());
        for (const Shape& own : shapes)
          inputs.push_back(broadcast(program.input(own, channels_last(types.from, own[1])), shape));
        program.add(chain, inputs, {program.output(shape, channels_last(types.to, shape[1]))});
        check(name + " of " + name_of(types, shape), program);
      };
      add("a gate and a residual", {Mul, {}, {{Add, relu()}}}, {gates, shape, shape});
      add("a scale, a residual and a shift", {Mul, {}, {{Add}, {Add, relu()}}}, {shape, channels, shape, gates});
      add("a normalization", {Mul, {}, {{Add, relu()}}}, {shape, channels, channels});
      add("two scales and shifts", {Mul, {}, {{Add}, {Mul}, {Add, leaky}}},
          {shape, gates, gates, channels, {1, 1, 1, 1}});
      add("a rotation", {Mul, {}, {{Add, {}, true}}}, {shape, channels, channels, shape});
      add("a gated product", {Copy, leaky, {{Mul}}}, {shape, shape});
      add("a difference", {Sub}, {shape, shape});
      add("a factor at the end", {Mul, {}, {{Add, leaky}, {Mul}}}, {shape, gates, shape, {1, 1, 1, 1}});
    }
  }
}

TEST_P(Kernels, ArithmeticOnOperandsOfTwoOrders) {
  using enum Elementwise::Op;
  for (const Shape& shape : std::vector<Shape>{{2, 70, 9, 7}, {1, 32, 8, 8}, {3, 5, 1, 40}, {1, 129, 3, 1}}) {
    for (const Conversion& types : regridding_conversions()) {
      for (const bool last_out : {false, true}) {
        TestProgram program;
        const Operand planar = program.input(shape, types.from);
        const Operand last = program.input(shape, channels_last(types.from, shape[1]));
        const Operand other = program.input(shape, last_out ? kF16 : channels_last(kF16, shape[1]));
        const Operand output = program.output(shape, last_out ? channels_last(types.to, shape[1]) : types.to);
        program.add(Elementwise{Sub, {}, {{Mul}}}, {planar, last, other}, {output});
        check(name_of(types, shape), program);
      }
    }
  }
}

TEST_P(Kernels, StatisticsOfGroups) {
  struct Case {
    Shape shape;
    std::int64_t groups = 1;
    std::int64_t span = 1;
    double low = -2;
  };
  for (const auto& [shape, groups, span, low] : std::vector<Case>{{{2, 32, 37, 41}, 32, 700},
                                                                  {{3, 24, 9, 7}, 4, 63},
                                                                  {{1, 3, 50, 50}, 1, 1100},
                                                                  {{2, 330, 5, 9}, 10, 7},
                                                                  {{2, 1, 1, 300}, 1, 299},
                                                                  {{2, 6, 1, 1}, 2, 1},
                                                                  {{1, 16, 30, 30}, 8, 256, 1000}}) {
    for (const Form& type : {kF32, kF16, kShiftedU8}) {
      for (const Form& form : {channels_last(type, shape[1]), unaligned(type, shape[1])}) {
        TestProgram program;
        const std::int64_t pixels = shape[2] * shape[3];
        GroupFactors factors{groups, pixels, span, 1e-3F};
        for (std::int64_t i = 0; i < shape[1]; ++i) {
          factors.scales.push_back(static_cast<float>(program.uniform(-1.5, 1.5)));
          factors.biases.push_back(static_cast<float>(program.uniform(-0.5, 0.5)));
        }
        const Operand input = program.input(shape, form, low, low + 6);
        const Operand moments = program.output({shape[0], shape[1], ceil_div(pixels, span), 2}, kF32);
        program.add(Moments{span}, {input}, {moments});
        program.add(factors, {moments}, {program.output({2, shape[0], shape[1]}, kF32)});
        check(formatted("{} groups of {} {}", groups, shape_text(shape), describe(form)), program);
      }
    }
  }
}

TEST_P(Kernels, PowersOfNegativeNumbers) {
  for (const double exponent : {2.0, 3.0, -1.0, 0.0}) {
    TestProgram program;
    const Operand base = program.input({77}, kF32, -3, -0.5);
    const Operand power = program.constant({1}, kF32);
    program.fill(power, {exponent});
    program.add(Elementwise{Elementwise::Op::Pow}, {base, broadcast(power, {77})}, {program.output({77}, kF32)});
    check(formatted("exponent {}", exponent), program);
  }
}

TEST_P(Kernels, StepsReadConstantsScratchAndEarlierOutputs) {
  const Shape shape{5, 300};
  TestProgram program;
  const Operand first = program.output(shape, kF32);
  const Operand middle = program.scratch(shape, ordered(kF32, {1, 0}));
  const Operand row = broadcast(program.constant({1, 300}, kS8), shape);
  program.add(Elementwise{Elementwise::Op::Sub}, {row, program.input(shape, kU8)}, {first});
  program.add(Elementwise{Elementwise::Op::Mul}, {first, row}, {middle});
  program.add(Elementwise{Elementwise::Op::Add}, {middle, first}, {program.output(shape, kF32)});
  check("three steps", program);
}

std::vector<std::pair<Shape, int>> shapes_and_axes() {
  return {{{3, 1000}, 1}, {{2, 49, 70}, 1}, {{5, 3, 4}, 0},    {{1, 300, 2}, 2}, {{2, 21, 5, 6}, 1},
          {{4, 1}, 1},    {{5000}, 0},      {{3, 301, 24}, 1}, {{37, 49}, 1}};
}

TEST_P(Kernels, Reductions) {
  for (const auto& [shape, axis] : shapes_and_axes()) {
    Shape output = shape;
    output[axis] = 1;
    for (const Reduction::Op op : {Reduction::Op::Sum, Reduction::Op::Mean, Reduction::Op::Max, Reduction::Op::Min,
                                   Reduction::Op::SumOfSquares}) {
      for (Conversion forms : regridding_conversions()) {
        if (shape.size() == 4) forms.from = unaligned(forms.from, shape[1]);
        check(formatted("op {} along {} of {}", static_cast<int>(op), axis, name_of(forms, shape)),
              one_step(Reduction{op, axis}, shape, output, forms));
      }
    }
  }
}

TEST_P(Kernels, SumsOfProducts) {
  for (const auto& [shape, axis] : shapes_and_axes()) {
    Shape output = shape;
    output[axis] = 1;
    Shape line(shape.size(), 1);
    line[axis] = shape[axis];
    for (const Shape& factors : {shape, line, output}) {
      for (const Conversion& forms : regridding_conversions()) {
        TestProgram program;
        program.add(Reduction{factors == line ? Reduction::Op::Sum : Reduction::Op::Mean, axis},
                    {program.input(shape, forms.from), broadcast(program.input(factors, kF16, -1, 1), shape)},
                    {program.output(output, forms.to)});
        check(formatted("by {} along {} of {}", shape_text(factors), axis, name_of(forms, shape)), program);
      }
    }
  }
}

TEST_P(Kernels, Softmax) {
  for (const auto& [shape, axis] : shapes_and_axes()) {
    for (Conversion forms : conversions()) {
      if (shape.size() == 4) forms.from = unaligned(forms.from, shape[1]);
      forms.to.scale = 0.00391F;
      check(formatted("along {} of {}", axis, name_of(forms, shape)), one_step(Softmax{axis}, shape, shape, forms));
    }
  }
  TestProgram program;
  const Operand logits = program.input({4, 33}, kF32);
  program.fill(logits, {500, 499, -std::numeric_limits<double>::infinity(), -1e4, 497.5});
  program.add(Softmax{1}, {logits}, {program.output({4, 33}, kF32)});
  check("large and masked logits", program);
}

std::vector<Resample::Tap> taps(std::int64_t from, std::int64_t to, bool linear) {
  std::vector<Resample::Tap> result;
  for (std::int64_t i = 0; i < to; ++i) {
    const double at = static_cast<double>(i * from) / static_cast<double>(to);
    const auto first = static_cast<std::int32_t>(at);
    const auto second = static_cast<std::int32_t>(std::min<std::int64_t>(first + 1, from - 1));
    result.push_back({first, linear ? second : first, linear ? static_cast<float>(at - first) : 0.0F});
  }
  return result;
}

TEST_P(Kernels, Resampling) {
  for (const auto& [input, output] : std::vector<std::pair<Shape, Shape>>{{{2, 32, 5, 6}, {2, 32, 10, 12}},
                                                                          {{1, 3, 9, 7}, {1, 3, 4, 17}},
                                                                          {{2, 16, 5, 3}, {2, 16, 19, 4}},
                                                                          {{1, 275, 1, 2}, {1, 275, 3, 5}},
                                                                          {{1, 70, 2, 23}, {1, 70, 3, 61}},
                                                                          {{1, 70, 3, 211}, {1, 70, 2, 13}}}) {
    for (const bool linear : {false, true}) {
      const Resample resample{taps(input[2], output[2], linear), taps(input[3], output[3], linear)};
      for (const Conversion& types : linear ? regridding_conversions() : conversions()) {
        for (const Conversion& forms : pixel_layouts(types, input[1])) {
          check(formatted("{} {}", linear ? "linear" : "nearest", name_of(forms, input)),
                one_step(resample, input, output, forms));
        }
        // A back end may fuse these two.
        TestProgram program;
        const Operand between = program.scratch(output, channels_last(types.to, input[1]));
        program.add(resample, {program.input(input, channels_last(types.from, input[1]))}, {between});
        program.add(Elementwise{}, {between}, {program.output(output, types.to)});
        check("into planes " + name_of(types, input), program);
      }
    }
  }
}

TEST_P(Kernels, SamplingOnAGrid) {
  using enum GridSample::Padding;
  for (const Shape& input : std::vector<Shape>{{2, 32, 5, 6}, {1, 3, 9, 1}, {1, 531, 2, 3}}) {
    for (int mode = 0; mode < 12; ++mode) {
      const GridSample sample{mode % 2 == 1, std::array{Zeros, Border, Reflection}[mode / 4], mode / 2 % 2 == 1};
      for (const Conversion& forms : std::vector<Conversion>{{kF32, kF32}, {kF16, kS8}, {kShiftedU8, kF16}}) {
        TestProgram program;
        const Operand grid = program.input({input[0], 7, 11, 2}, ordered(kF32, {0, 3, 1, 2}), -1.5, mode < 8 ? 1.5 : 6);
        program.add(sample, {program.input(input, channels_last(forms.from, input[1])), grid},
                    {program.output({input[0], input[1], 7, 11}, channels_last(forms.to, input[1]))});
        check(formatted("mode {} of {}", mode, name_of(forms, input)), program);
      }
    }
  }
}

TEST_P(Kernels, Gathering) {
  for (const Shape& table : std::vector<Shape>{{1, 50, 300}, {6, 9, 1}, {3, 11, 5}}) {
    for (const Conversion& forms : conversions()) {
      for (const DataType index_type : {DataType::Int32, DataType::Int64}) {
        TestProgram program;
        const Operand source = program.input(table, table[0] == 3 ? ordered(forms.from, {2, 0, 1}) : forms.from);
        const Operand indices = program.input({13}, {index_type});
        program.fill(indices, {0, 8, -1, 3, 3, -9, 5});
        program.add(Gather{}, {source, indices}, {program.output({table[0], 13, table[2]}, forms.to)});
        check(formatted("{} by {}", name_of(forms, table), type_name(index_type)), program);
      }
    }
  }
}

}  // namespace
}  // namespace octile::testing
