#include <cmath>
#include <optional>

#include "core/error.h"
#include "core/hash.h"
#include "core/tensors.h"
#include "engine/kernels/suite.h"

namespace octile::testing {
namespace {

struct Layer {
  Shape input;  ///< N x C x H x W.
  std::int64_t filters = 0;
  Window window;
  int groups = 1;
  std::optional<std::array<int, 2>> far_pad;  ///< Below and to the right, if it differs from the near padding.
  Form from = kU8;                            ///< Stored as NHWC unless it has an order.
  std::vector<Form> to{kS8};
  std::optional<Form> residual;
  bool residual_after_activation = false;
  Activation activation;
  float input_step = 0;
};

std::string name_of(const Layer& layer) {
  const Window& window = layer.window;
  std::string name = formatted("{} {} to {} filters, kernel {}x{} stride {}x{} dilation {}x{} pad {}x{}, {} groups",
                               shape_text(layer.input), describe(layer.from), layer.filters, window.kernel[0],
                               window.kernel[1], window.stride[0], window.stride[1], window.dilation[0],
                               window.dilation[1], window.pad[0], window.pad[1], layer.groups);
  name += formatted(", activation {}", static_cast<int>(layer.activation.kind));
  if (layer.residual) {
    name +=
        formatted(", {} residual {}", layer.residual_after_activation ? "late" : "early", describe(*layer.residual));
  }
  for (const Form& form : layer.to) name += ", output " + describe(form);
  return name;
}

Shape output_shape(const Layer& layer) {
  const std::array<int, 2> far_pad = layer.far_pad.value_or(layer.window.pad);
  return {layer.input[0], layer.filters, window_outputs(layer.window, 0, layer.input[2], far_pad[0]),
          window_outputs(layer.window, 1, layer.input[3], far_pad[1])};
}

Form input_form(const Layer& layer) {
  return layer.from.order.empty() ? channels_last(layer.from, layer.input[1]) : layer.from;
}

/// Random weights, scaled so that results have a deviation near 1. Float ones are exact in Float16.
Convolution random_convolution(TestProgram& program, const Layer& layer) {
  const Shape shape{layer.filters, layer.input[1] / layer.groups, layer.window.kernel[0], layer.window.kernel[1]};
  const std::int64_t depth = element_count(shape) / layer.filters;
  const double level = 1 / (150 * std::sqrt(static_cast<double>(depth)));
  const bool integer = has_levels(layer.from.type) || layer.input_step != 0;
  const DataType levels = layer.from.type == DataType::Float8E4M3 ? layer.from.type : DataType::Int8;
  std::vector<float> weights(element_count(shape));
  for (float& weight : weights) {
    weight = static_cast<float>(std::floor(program.uniform(-128, 128)));
    if (!integer) weight = std::ldexp(weight, std::ilogb(level));
  }
  Convolution convolution{.window = layer.window,
                          .groups = layer.groups,
                          .weights = cast(Tensor::from(shape, weights), integer ? levels : DataType::Float32),
                          .activation = layer.activation,
                          .residual_after_activation = layer.residual_after_activation,
                          .input_step = layer.input_step};
  convolution.weights_hash = hash_tensor(convolution.weights);
  // Log and Sqrt need results well above zero.
  const Activation::Kind kind = layer.activation.kind;
  const double lift = kind == Activation::Kind::Log || kind == Activation::Kind::Sqrt ? 12 : 0;
  for (std::int64_t filter = 0; filter < layer.filters; ++filter) {
    convolution.weight_scales.push_back(integer ? static_cast<float>(level * program.uniform(0.5, 1.5)) : 1.0F);
    convolution.bias.push_back(static_cast<float>(lift + program.uniform(-0.5, 0.5)));
    if (kind == Activation::Kind::PRelu) {
      convolution.activation.slopes.push_back(static_cast<float>(program.uniform(-0.5, 1.5)));
    }
  }
  return convolution;
}

TestProgram program_of(const Layer& layer) {
  TestProgram program;
  std::vector<Operand> inputs{program.input(layer.input, input_form(layer))};
  if (layer.residual) {
    inputs.push_back(program.input(output_shape(layer), channels_last(*layer.residual, layer.filters)));
  }
  std::vector<Operand> outputs;
  outputs.reserve(layer.to.size());
  for (const Form& form : layer.to) {
    outputs.push_back(program.output(output_shape(layer), channels_last(form, layer.filters)));
  }
  program.add(random_convolution(program, layer), inputs, outputs);
  return program;
}

/// A layer whose output is the bare INT32 sum, with inputs and weights that repeat the given patterns.
TestProgram sums_program(Layer layer, const std::vector<double>& inputs, const std::vector<int>& weights) {
  TestProgram program;
  layer.from.scale = 1;
  const Operand input = program.input(layer.input, input_form(layer));
  program.fill(input, inputs);
  Convolution convolution = random_convolution(program, layer);
  std::size_t next = 0;
  for (std::int8_t& weight : convolution.weights.values<std::int8_t>()) {
    weight = static_cast<std::int8_t>(weights[next++ % weights.size()]);
  }
  convolution.weights_hash = hash_tensor(convolution.weights);
  convolution.weight_scales.assign(layer.filters, 1);
  convolution.bias.assign(layer.filters, 0);
  // Float32 holds every integer up to 2^24.
  if (convolution.weights.size() / layer.filters * 255 * 128 <= 1 << 24) program.require_exact();
  program.add(convolution, {input}, {program.output(output_shape(layer), channels_last(kF32, layer.filters))});
  return program;
}

Form with_layout(Form form, std::int64_t pitch, std::int64_t offset = 0) {
  form.pitch = pitch;
  form.offset = offset;
  return form;
}

Form planar(Form form) {
  form.order = {0, 1, 2, 3};
  return form;
}

/// One small layer for each family of kernels.
std::vector<Layer> one_of_each_family() {
  return {{{2, 48, 7, 9}, 40, square(1)},     {{1, 32, 12, 11}, 72, square(3)},  {{1, 24, 9, 9}, 19, square(3, 2)},
          {{2, 40, 9, 8}, 40, square(3), 40}, {{1, 32, 6, 7}, 48, square(3), 2}, {{1, 3, 18, 21}, 24, square(3, 2)}};
}

TEST_P(Kernels, PointwiseConvolutions) {
  for (const Layer& layer : std::vector<Layer>{{{1, 64, 8, 16}, 64},
                                               {{1, 16, 1, 1}, 16},
                                               {{1, 5, 3, 3}, 1},
                                               {{1, 17, 5, 13}, 33},
                                               {{3, 129, 1, 43}, 129},
                                               {{1, 256, 1, 257}, 65},
                                               {{2, 24, 14, 14}, 144},
                                               {{1, 96, 7, 7}, 257},
                                               {{2, 64, 15, 14}, 128, square(1, 2)},
                                               {{1, 32, 6, 5}, 24, {.pad = {1, 2}}},
                                               {{4, 16, 80, 81}, 24}}) {
    check(name_of(layer), program_of(layer));
  }
}

/// Each with several ends.
std::vector<Layer> with_epilogues(const std::vector<Layer>& layers, const Form& bytes) {
  using enum Activation::Kind;
  std::vector<Layer> all;
  for (Layer layer : layers) {
    for (const std::vector<Form>& to : {std::vector{bytes}, {kF32}, {kF16}, {bytes, kF16}, {kShiftedU8}}) {
      for (const Activation& activation : {Activation{}, relu(), {Gelu}, {Silu, 1}, {Sigmoid}}) {
        layer.to = to;
        layer.activation = activation;
        layer.residual = all.size() % 3 == 0 ? std::optional(all.size() % 2 == 0 ? kF16 : kS8) : std::nullopt;
        all.push_back(layer);
      }
    }
  }
  return all;
}

TEST_P(Kernels, ConvolutionsOf16BitInputs) {
  if (!multiplies(DataType::Int16)) GTEST_SKIP() << "It multiplies such inputs as floats.";
  std::vector<Layer> layers = with_epilogues({{{1, 24, 5, 7}, 24}, {{1, 530, 1, 7}, 19}}, kS8);
  for (const Layer& layer : one_of_each_family()) layers.push_back(layer);
  layers.push_back({{1, 200, 5, 6}, 70, square(3)});
  layers.push_back({{1, 1030, 140, 1}, 66});
  layers.push_back({{1, 70, 7, 6}, 20, square(3, 1, 2)});
  for (Layer& layer : layers) {
    layer.from = kF32;
    layer.input_step = 0x1p-14F;  // Inputs beyond 2 saturate.
    check(name_of(layer), program_of(layer));
  }
}

TEST_P(Kernels, SumsOf16BitInputsDoNotOverflow) {
  if (!multiplies(DataType::Int16)) GTEST_SKIP() << "It multiplies such inputs as floats.";
  for (const std::int64_t depth : {508, 512, 4099}) {
    const Layer layer{.input{1, depth, 1, 3}, .filters = 17, .from = kF32, .input_step = 1};
    check(name_of(layer), sums_program(layer, {-32768}, {-128}));
  }
}

TEST_P(Kernels, Float8Convolutions) {
  if (!multiplies(DataType::Float8E4M3)) GTEST_SKIP() << "It multiplies FP8 as floats.";
  std::vector<Layer> layers = with_epilogues({{{1, 192, 70, 1}, 192}, {{2, 32, 9, 8}, 40, square(3)}}, kF8);
  layers.push_back({.input{1, 768, 300, 1}, .filters = 384, .to{kF8}});
  layers.push_back({.input{1, 24, 9, 9}, .filters = 19, .window = square(3, 2), .to{kF8}});
  layers.push_back({.input{3, 5, 1, 1}, .filters = 3, .to{with_layout(kF8, 3)}});
  for (Layer& layer : layers) {
    layer.from = kF8;
    TestProgram program = program_of(layer);
    program.allow_error(2e-3);  // The tensor cores keep about 14 bits of such sums.
    check(name_of(layer), program);
  }
}

TEST_P(Kernels, RoundingToFloat8) {
  using enum Activation::Kind;
  const std::vector<double> awkward{0,   -0.0, 0.5,  1.5,    -2.5,    17,     19,     0x1p-10, 0x3p-10, 0.0153,
                                    447, 464,  -1e9, 0x1p23, 8388609, 1.0625, 1.1875, -0.3,    HUGE_VAL};
  const auto check_exact = [&](Activation::Kind kind, Form to) {
    TestProgram program;
    const Operand input = program.input({3, 57}, kF32);
    program.fill(input, awkward);
    program.require_exact();
    program.add(Elementwise{.activation = {kind}}, {input}, {program.output({3, 57}, to)});
    check(formatted("activation {} to {}", static_cast<int>(kind), describe(to)), program);
  };
  check_exact(Round, kF32);
  check_exact(RoundToFloat8, kF32);
  if (multiplies(DataType::Float8E4M3)) check_exact(None, {.type = DataType::Float8E4M3, .scale = 0.5F});
}

TEST_P(Kernels, MatrixProducts) {
  for (const Layer& layer : std::vector<Layer>{{.input{1, 512, 1, 1}, .filters = 1000, .to{with_layout(kF32, 1000)}},
                                               {.input{7, 2048, 1, 1}, .filters = 10, .to{with_layout(kF32, 10)}},
                                               {.input{33, 100, 1, 1}, .filters = 37, .from = kS8},
                                               {.input{1, 384, 130, 1}, .filters = 192, .from = kShiftedU8},
                                               {.input{1, 270, 261, 1}, .filters = 136, .from = kS8},
                                               {.input{2, 4100, 1, 1}, .filters = 70},
                                               {.input{5, 3, 1, 1}, .filters = 2, .to{with_layout(kS8, 2)}}}) {
    check(name_of(layer), program_of(layer));
  }
}

TEST_P(Kernels, ThreeByThreeConvolutions) {
  for (const Layer& layer : std::vector<Layer>{{{1, 64, 16, 16}, 64, square(3)},
                                               {{2, 128, 7, 7}, 130, square(3)},
                                               {{1, 33, 13, 11}, 17, square(3)},
                                               {{3, 16, 1, 1}, 8, square(3)},
                                               {{1, 8, 2, 35}, 32, square(3)},
                                               {{1, 272, 9, 5}, 48, square(3)},
                                               {{2, 16, 57, 55}, 16, square(3)},
                                               {{1, 48, 12, 15}, 40, {.kernel = {3, 3}}},
                                               {{1, 32, 9, 10}, 32, {.kernel = {3, 3}, .pad = {2, 0}}, 1, {{0, 2}}},
                                               {{2, 64, 14, 14}, 128, square(3, 2)},
                                               {{1, 40, 15, 17}, 24, square(3, 2)}}) {
    check(name_of(layer), program_of(layer));
  }
}

TEST_P(Kernels, UnusualWindows) {
  for (const Layer& layer : std::vector<Layer>{
           {{1, 32, 13, 12}, 32, square(3, 1, 2)},
           {{1, 16, 9, 9}, 16, square(3, 2, 5)},
           {{1, 20, 11, 10}, 24, square(5)},
           {{2, 32, 10, 10}, 32, {.kernel = {3, 3}, .stride = {2, 2}}, 1, {{1, 1}}},
           {{1, 64, 8, 9}, 48, {.kernel = {1, 7}, .pad = {0, 3}}},
           {{1, 64, 9, 8}, 48, {.kernel = {7, 1}, .pad = {3, 0}}},
           {{2, 24, 1, 50}, 30, {.kernel = {1, 4}, .stride = {1, 3}, .dilation = {1, 2}, .pad = {0, 5}}, 1, {{0, 0}}},
           {{1, 16, 12, 17}, 20, {{2, 3}, {3, 1}, {2, 3}, {0, 4}}, 1, {{3, 1}}},
           {{2, 16, 8, 12}, 32, {.kernel = {4, 4}, .stride = {4, 4}}},
           {{3, 32, 5, 5}, 10, {.kernel = {5, 5}}},
           {{1, 16, 3, 3}, 16, {.kernel = {2, 2}, .pad = {3, 3}}}}) {
    check(name_of(layer), program_of(layer));
  }
}

TEST_P(Kernels, GroupedConvolutions) {
  for (const Layer& layer : std::vector<Layer>{{{1, 128, 7, 7}, 128, square(3), 32},
                                               {{2, 64, 6, 5}, 96, square(1), 2},
                                               {{1, 30, 9, 9}, 21, square(3, 2), 3},
                                               {{1, 48, 8, 8}, 48, square(3), 6},
                                               {{1, 256, 5, 5}, 160, square(3), 2},
                                               {{1, 24, 5, 7}, 12, square(3), 12},
                                               {{1, 4, 5, 7}, 6, square(3), 2}}) {
    check(name_of(layer), program_of(layer));
  }
}

TEST_P(Kernels, DepthwiseConvolutions) {
  for (const Layer& layer : std::vector<Layer>{{{1, 32, 20, 23}, 32, square(3), 32},
                                               {{2, 96, 15, 14}, 96, square(3, 2), 96},
                                               {{1, 144, 7, 7}, 144, square(3), 144},
                                               {{1, 17, 9, 11}, 17, square(5), 17},
                                               {{1, 72, 12, 12}, 72, square(5, 2), 72},
                                               {{1, 24, 8, 8}, 24, square(7), 24},
                                               {{1, 65, 10, 9}, 65, square(3, 1, 2), 65},
                                               {{1, 16, 8, 8}, 16, {.kernel = {3, 3}, .stride = {2, 1}}, 16, {{1, 1}}},
                                               {{2, 40, 1, 33}, 40, {.kernel = {1, 9}, .pad = {0, 4}}, 40},
                                               {{1, 48, 2, 1}, 48, square(3), 48},
                                               {{1, 20, 4, 4}, 20, square(1), 20},
                                               {{1, 3, 9, 9}, 3, square(3), 3},
                                               {{1, 16, 9, 9}, 32, square(3), 16},
                                               {{1, 7, 9, 9}, 21, square(3, 2), 7}}) {
    check(name_of(layer), program_of(layer));
  }
  for (const std::array<int, 2> kernel : {std::array{5, 5}, {7, 7}, {2, 2}, {4, 6}, {7, 1}, {3, 5}}) {
    for (const int stride : {1, 2}) {
      for (const std::int64_t channels : {8, 18, 48}) {
        const Window window{kernel, {stride, stride}, {1, 1}, {kernel[0] / 2, kernel[1] / 2}};
        Layer layer{{2, channels, 17, 13}, channels, window, static_cast<int>(channels)};
        for (const auto& [from, to] : {std::pair{kShiftedS8, kShiftedU8}, {kShiftedU8, kF32}}) {
          layer.from = from;
          layer.to = {to};
          check(name_of(layer), program_of(layer));
        }
      }
    }
  }
}

TEST_P(Kernels, DepthwiseWindowsOfAnyHeight) {
  int turn = 0;
  for (const int height : {1, 2, 3, 4, 5, 8, 9, 13}) {
    for (const auto& [stride, dilation] : {std::pair{1, 1}, {2, 1}, {3, 1}, {5, 1}, {1, 2}, {2, 2}, {2, 3}, {3, 2}}) {
      const Window window{{height, 3}, {stride, 1}, {dilation, 1}, {height / 2 * dilation, 1}};
      const int channels = std::array{5, 16, 33, 70}[turn % 4];
      Layer layer{{1, channels, 37, turn % 7 == 0 ? 110 : 3}, channels, window, channels};
      layer.from = std::array{kShiftedU8, kShiftedS8, kF32}[turn++ % 3];
      layer.to = {kF32};
      check(name_of(layer), program_of(layer));
    }
  }
}

TEST_P(Kernels, DepthwiseWindowsOfAnySize) {
  for (Layer layer : std::vector<Layer>{
           {{2, 24, 14, 13}, 24, square(9), 24},
           {{1, 18, 15, 21}, 18, square(9, 2), 18},
           {{1, 16, 12, 37}, 16, square(5, 1, 3), 16},
           {{1, 8, 17, 19}, 8, square(3, 4, 6), 8},
           {{2, 32, 1, 70}, 32, {.kernel = {1, 31}, .pad = {0, 30}}, 32, {{0, 0}}},
           {{1, 12, 23, 6}, 12, {.kernel = {11, 2}, .stride = {3, 1}, .dilation = {2, 1}, .pad = {10, 0}}, 12},
           {{1, 16, 9, 16}, 16, {.kernel = {2, 2}, .stride = {4, 4}}, 16}}) {
    for (const auto& [from, to] : {std::pair{kShiftedU8, kS8}, {kShiftedS8, kF16}}) {
      layer.from = from;
      layer.to = {to};
      check(name_of(layer), program_of(layer));
    }
  }
}

TEST_P(Kernels, DepthwiseWindowsOfHalves) {
  for (Layer layer : std::vector<Layer>{{{2, 24, 14, 13}, 24, square(3), 24},
                                        {{1, 18, 15, 21}, 18, square(3, 2), 18},
                                        {{1, 40, 7, 7}, 40, square(5), 40},
                                        {{2, 8, 11, 6}, 8, square(5, 2), 8},
                                        {{1, 16, 9, 10}, 16, square(7), 16},
                                        {{1, 12, 19, 16}, 12, {{7, 2}, {2, 3}, {1, 2}, {1, 3}}, 12}}) {
    layer.from = kF16;
    layer.activation = {Activation::Kind::HardSwish, 1.0F / 6, 0.5F};
    for (const std::vector<Form>& to : std::vector<std::vector<Form>>{{kF16}, {kShiftedU8, kF16}}) {
      layer.to = to;
      check(name_of(layer), program_of(layer));
    }
  }
}

/// Every number of rows beside whole tiles, and of channels beside whole vectors.
TEST_P(Kernels, EndsOfPartialTiles) {
  using enum Activation::Kind;
  for (std::int64_t turn = 0; turn < 70; ++turn) {
    const std::int64_t filters = turn + 1;
    Layer layer{{1, 20, 1, 1 + turn % 27}, filters};
    layer.from = turn % 2 == 0 ? kShiftedU8 : with_layout(kU8, 64, 16);
    for (const Form& to : {kU8, kShiftedS8, kF32}) {
      layer.to = {with_layout(to, filters + 3, 1)};
      layer.residual = turn % 3 == 0 ? std::optional(with_layout(to, filters)) : std::nullopt;
      layer.activation = std::array{relu(), Activation{}, Activation{Silu, 1}, relu(), Activation{Gelu}}[turn % 5];
      check(name_of(layer), program_of(layer));
    }
  }
}

TEST_P(Kernels, GatesOfAnySteepness) {
  using enum Activation::Kind;
  for (const Activation& activation : std::vector<Activation>{
           {Gelu}, {Silu, 1}, {Silu, 1.702F}, {Silu, 1.6F, 0.07F}, {Silu, 0.05F}, {Silu, 40}, {Silu, -1}}) {
    // The fine grid shows the whole dip below zero.
    for (const float step : {0.1F, 0.004F}) {
      const Layer layer{
          .input{1, 16, 40, 40}, .filters = 32, .to{{DataType::UInt8, 100, step}}, .activation = activation};
      TestProgram program;
      const Operand input = program.input(layer.input, input_form(layer));
      Convolution convolution = random_convolution(program, layer);
      for (float& scale : convolution.weight_scales) scale *= 8;
      program.add(convolution, {input},
                  {program.output(output_shape(layer), channels_last(layer.to[0], layer.filters))});
      check(formatted("{}, alpha {}, step {}", name_of(layer), activation.alpha, step), program);
    }
  }
}

TEST_P(Kernels, NarrowConvolutions) {
  for (Layer layer : std::vector<Layer>{{{2, 3, 37, 41}, 64, square(7, 2)},
                                        {{1, 3, 32, 32}, 32, square(3, 2)},
                                        {{1, 3, 15, 14}, 16, square(3)},
                                        {{3, 1, 28, 28}, 8, square(5)},
                                        {{1, 1, 49, 10}, 64, {{10, 4}, {2, 2}, {1, 1}, {4, 1}}, 1, {{5, 1}}},
                                        {{1, 4, 13, 13}, 33, square(3, 1, 2)},
                                        {{1, 2, 9, 9}, 5, square(1)},
                                        {{1, 3, 32, 48}, 96, {.kernel = {16, 16}, .stride = {16, 16}}}}) {
    for (const Form& from : {planar(kS8), planar(kShiftedU8), with_layout(kS8, 4), with_layout(kShiftedS8, 4),
                             with_layout(kU8, layer.input[1])}) {
      layer.from = from;
      check(name_of(layer), program_of(layer));
    }
  }
}

TEST_P(Kernels, InputTypesAndZeroPoints) {
  for (Layer layer : one_of_each_family()) {
    for (const Form& from : {kS8, kShiftedU8, kShiftedS8, Form{DataType::Int8, -128}, Form{DataType::UInt8, 255},
                             with_layout(kU8, 96, 32)}) {
      layer.from = from;
      check(name_of(layer), program_of(layer));
    }
  }
}

TEST_P(Kernels, ZeroPointsWithoutPadding) {
  for (Layer layer : std::vector<Layer>{{{2, 960, 7, 7}, 160},
                                        {{2, 64, 15, 14}, 128, square(1, 2)},
                                        {{2, 32, 12, 11}, 72, {.kernel = {3, 3}}},
                                        {{1, 64, 9, 9}, 64, {.kernel = {2, 2}, .stride = {2, 2}}, 2}}) {
    for (const Form& to : {kShiftedU8, kF32}) {
      layer.from = kShiftedU8;
      layer.to = {to};
      check(name_of(layer), program_of(layer));
    }
  }
}

TEST_P(Kernels, OutputTypesAndSlices) {
  for (Layer layer : one_of_each_family()) {
    const std::int64_t dense = layer.filters;
    for (const std::vector<Form>& to : std::vector<std::vector<Form>>{{kU8},
                                                                      {kShiftedU8},
                                                                      {kShiftedS8},
                                                                      {kF16},
                                                                      {kF32},
                                                                      {kU8, kF16},
                                                                      {kF32, kShiftedS8},
                                                                      {kS8, kShiftedU8},
                                                                      {with_layout(kS8, dense)},
                                                                      {with_layout(kU8, dense + 7, 3)},
                                                                      {with_layout(kS8, 128, 16)},
                                                                      {with_layout(kF16, dense + 3, 1)},
                                                                      {with_layout(kF32, dense + 2, 1)}}) {
      layer.to = to;
      check(name_of(layer), program_of(layer));
    }
  }
}

TEST_P(Kernels, Residuals) {
  for (Layer layer : one_of_each_family()) {
    layer.activation = relu();
    for (const Form& residual :
         {kU8, kS8, kShiftedU8, kF16, kF32, with_layout(kShiftedS8, layer.filters + 5, 3), with_layout(kF32, 75, 1)}) {
      for (const bool after : {false, true}) {
        layer.residual = residual;
        layer.residual_after_activation = after;
        layer.to = {after ? kShiftedS8 : kU8};
        check(name_of(layer), program_of(layer));
      }
    }
  }
}

TEST_P(Kernels, ResidualsBetweenTypes) {
  using enum Activation::Kind;
  for (Layer layer : std::vector<Layer>{{{2, 48, 7, 9}, 40, square(1)}, {{1, 32, 9, 8}, 192, square(3)}}) {
    for (const std::vector<Form>& to : std::vector<std::vector<Form>>{{kF16}, {kF32}, {kS8, kF16}, {kF32, kU8}}) {
      for (const Form& residual : {kShiftedU8, kF16, kF32}) {
        for (const auto& [activation, after] :
             {std::pair{relu(), false}, {relu(), true}, {{Gelu}, true}, {{Silu, 1}, false}}) {
          layer.to = to;
          layer.residual = residual;
          layer.activation = activation;
          layer.residual_after_activation = after;
          check(name_of(layer), program_of(layer));
        }
      }
    }
  }
}

TEST_P(Kernels, CurvesAroundAResidual) {
  using enum Activation::Kind;
  for (Layer layer : std::vector<Layer>{{{2, 48, 7, 9}, 40, square(1)}, {{1, 32, 9, 8}, 128, square(3)}}) {
    for (const Activation& activation : std::vector<Activation>{{Gelu}, {Silu, 1.7F}, {LeakyRelu, 0.1F}, {}}) {
      for (const bool after : {false, true}) {
        layer.residual = kShiftedU8;
        layer.activation = activation;
        layer.residual_after_activation = after;
        TestProgram program = program_of(layer);
        check(name_of(layer), program);
        program.add_gains();
        check(name_of(layer) + " with gains", program);
      }
    }
  }
}

TEST_P(Kernels, GatedConvolutions) {
  using enum Activation::Kind;
  const Form coarse{DataType::Int8, -5, 0.0613F};
  const std::array<InnerFormat, 2> levels{{{DataType::UInt8, {0.00917F, 31}}, {DataType::Int8, {0.0187F, 0}}}};
  for (const Layer& layer :
       std::vector<Layer>{{.input{1, 256, 150, 1}, .filters = 384, .from = kS8, .to{coarse}, .activation{Silu, 1}},
                          {.input{2, 72, 9, 7}, .filters = 80, .from = kShiftedU8, .to{kF16}, .activation{Gelu}},
                          {.input{1, 24, 9, 8}, .filters = 38, .window = square(3), .to{with_layout(coarse, 21, 1)}},
                          {.input{3, 40, 1, 30}, .filters = 144, .from = kF16, .to{coarse}, .activation{Sigmoid}},
                          {.input{1, 20, 5, 5}, .filters = 6, .from = kF32, .to{kF32}, .activation = relu()}}) {
    TestProgram program;
    Convolution convolution = random_convolution(program, layer);
    const bool rounds = is_8bit(layer.to[0].type);
    convolution.gate = rounds ? levels : std::array<InnerFormat, 2>{};
    Shape shape = output_shape(layer);
    shape[1] /= 2;
    program.add(convolution, {program.input(layer.input, input_form(layer))},
                {program.output(shape, channels_last(layer.to[0], shape[1]))});
    check(name_of(layer), program);
    if (!rounds) continue;
    program.add_gains();
    check(name_of(layer) + " with gains", program);
  }
}

TEST_P(Kernels, OutputsThatOwnTheirGaps) {
  for (Layer layer : std::vector<Layer>{{{2, 58, 7, 9}, 58},
                                        {{1, 26, 9, 8}, 26, square(3)},
                                        {{2, 18, 9, 8}, 18, square(3), 18},
                                        {{1, 3, 9, 8}, 21, square(3)}}) {
    for (Form to : {kU8, kF16, kF32}) {
      for (const std::optional<Form>& residual : {std::optional<Form>(), {to}}) {
        to.owns_gaps = true;
        layer.to = {to};
        layer.residual = residual;
        check(name_of(layer), program_of(layer));
      }
    }
  }
}

/// So many that each block of a GPU goes round its rings several times.
TEST_P(Kernels, ManyTiles) {
  for (const Layer& layer :
       std::vector<Layer>{{.input{1, 16, 4999, 7}, .filters = 32, .activation{Activation::Kind::Silu, 1}},
                          {.input{1, 160, 1801, 1}, .filters = 960, .from = kS8, .activation{Activation::Kind::Gelu}},
                          {.input{1, 16, 4501, 1}, .filters = 768, .to{kF16}, .residual = kF16},
                          {.input{14, 8, 31, 30}, .filters = 128, .window = square(3), .residual = kS8}}) {
    check(name_of(layer), program_of(layer));
  }
}

TEST_P(Kernels, ProductsOfRowsWithTheirOwnGrids) {
  const Activation gelu{Activation::Kind::Gelu};
  for (const Layer& layer :
       std::vector<Layer>{{.input{1, 384, 77, 1}, .filters = 192, .to{kF16}},
                          {.input{2, 96, 9, 7}, .filters = 384, .to{kF32}, .activation = gelu},
                          {.input{1, 200, 130, 1}, .filters = 64, .to{kS8, kF16}, .residual = kF16},
                          {.input{1, 64, 300, 1}, .filters = 128, .activation = gelu},
                          {.input{3, 19, 1, 1}, .filters = 5, .to{kF32}, .residual = kF32},
                          {.input{1, 1536, 1, 1}, .filters = 40, .to{kF32}}}) {
    TestProgram program;
    const Shape shape = output_shape(layer);
    std::vector<Operand> inputs{program.input(layer.input, input_form(layer))};
    inputs[0].grid = {};
    if (layer.residual) inputs.push_back(program.input(shape, channels_last(*layer.residual, layer.filters)));
    inputs.push_back(program.input({shape[0], 2, shape[2], shape[3]}, channels_last(with_layout(kF32, 2), 2)));
    std::vector<double> grids(element_count(inputs.back().shape));
    for (std::int64_t i = 0; double& value : grids)
      value = i++ / shape[2] / shape[3] % 2 == 0 ? program.uniform(0.005, 0.03) : program.uniform(-3, 0);
    program.fill(inputs.back(), grids);
    std::vector<Operand> outputs;
    outputs.reserve(layer.to.size());
    for (const Form& form : layer.to) outputs.push_back(program.output(shape, channels_last(form, layer.filters)));
    Convolution convolution = random_convolution(program, layer);
    convolution.row_grids = true;
    program.add(convolution, inputs, outputs);
    check(name_of(layer), program);
  }
}

TEST_P(Kernels, Volumes) {
  const auto depth = [](int kernel, int stride, int dilation, int pad, std::int64_t inputs) {
    return Planes{kernel, stride, dilation,
                  pad,    inputs, window_outputs({{kernel}, {stride}, {dilation}, {pad}}, 0, inputs, pad)};
  };
  for (const auto& [layer, planes] : std::vector<std::pair<Layer, Planes>>{
           {{{10, 32, 9, 8}, 40, square(3)}, depth(3, 1, 1, 1, 5)},
           {{{14, 64, 7, 9}, 64, square(3, 2)}, depth(3, 2, 1, 1, 7)},
           {{{8, 96, 5, 6}, 32, square(1)}, depth(1, 2, 1, 0, 4)},
           {{{9, 256, 3, 4}, 72, square(1)}, depth(3, 1, 2, 0, 9)},
           {{{3, 32, 1, 1}, 16, square(3)}, depth(5, 1, 1, 2, 1)},
           {{.input{12, 16, 6, 5}, .filters = 24, .window = square(3), .from = kF16, .to{kF16}},
            depth(2, 3, 1, 1, 6)}}) {
    TestProgram program;
    const Operand input = program.input(layer.input, input_form(layer));
    Layer unfolded = layer;
    unfolded.input[0] = layer.input[0] / planes.inputs * planes.outputs;
    unfolded.input[1] *= planes.kernel;
    Convolution convolution = random_convolution(program, unfolded);
    convolution.planes = planes;
    program.add(convolution, {input},
                {program.output(output_shape(unfolded), channels_last(layer.to[0], layer.filters))});
    check(formatted("{}, {} planes deep", name_of(layer), planes.kernel), program);
  }
}

TEST_P(Kernels, ConvolutionActivations) {
  std::vector<Activation> activations = sample_activations();
  activations.push_back({Activation::Kind::PRelu});
  for (Layer layer : one_of_each_family()) {
    for (const Activation& activation : activations) {
      layer.activation = activation;
      for (const Form& to : {kShiftedS8, kF16, kF32}) {
        layer.to = {to};
        check(name_of(layer), program_of(layer));
      }
    }
  }
}

TEST_P(Kernels, GainsOfConvolutions) {
  using enum Activation::Kind;
  std::vector<Layer> layers = one_of_each_family();
  layers.push_back({{1, 128, 10, 15}, 320, square(1)});
  for (Layer layer : layers) {
    const auto check_with_gains = [&] {
      TestProgram program = program_of(layer);
      program.add_gains();
      check(name_of(layer), program);
    };
    for (const Activation& activation :
         std::vector<Activation>{{}, relu(), {Clip, 0, 0.9F}, {Clip, -0.4F, 1.3F}, {Gelu}, {Tanh}}) {
      layer.activation = activation;
      check_with_gains();
    }
    layer.activation = relu();
    layer.residual = kS8;
    check_with_gains();
    layer.to = {kShiftedU8, kF16};
    check_with_gains();
  }
}

TEST_P(Kernels, ExtremeValuesSumExactly) {
  for (Layer layer : std::vector<Layer>{{{1, 512, 3, 5}, 32},
                                        {{1, 56, 10, 10}, 32, square(3)},
                                        {{1, 32, 7, 7}, 16, square(3, 2)},
                                        {{1, 32, 6, 6}, 32, square(3), 32},
                                        {{1, 3, 14, 14}, 16, square(7, 2)},
                                        {{1, 2304, 6, 6}, 8, square(3)}}) {
    for (const std::vector<int>& weights : std::vector<std::vector<int>>{{127}, {-127}, {-128}, {127, -128}}) {
      const std::string name = formatted(", weights from {} to {}", weights.front(), weights.back());
      layer.from = kU8;
      check(name_of(layer) + name, sums_program(layer, {255}, weights));
      layer.from = {DataType::Int8, 127};
      check(name_of(layer) + name, sums_program(layer, {-128}, weights));
      layer.from = kS8;
      check(name_of(layer) + name, sums_program(layer, {-128, 127, 127}, weights));
    }
  }
}

/// Winograd's larger tiles are exact for sums below 2^25: 115 channels of 255 x 127 are just below, and 116 above.
TEST_P(Kernels, SumsAtTheLimitOfWinogradTiles) {
  for (const std::int64_t channels : {115, 116}) {
    for (const int weight : {127, -127}) {
      const Layer layer{{1, channels, 8, 8}, 16, square(3)};
      check(formatted("{}, weights of {}", name_of(layer), weight), sums_program(layer, {255}, {weight}));
    }
  }
}

/// Small weights let byte products share a 16-bit sum. These come just within that limit, and just beyond it.
TEST_P(Kernels, SumsAtTheLimitOfSixteenBits) {
  for (const int weight : {16, 17, 21, 22, 32, 33, 64, 65}) {
    for (const std::vector<int>& weights : {std::vector{weight}, {-weight}, {weight - 1, weight, 0, -weight, 1}}) {
      const Layer layer{{1, 400, 5, 13}, 24};
      check(formatted("{}, weights from {}", name_of(layer), weights.front()), sums_program(layer, {255}, weights));
    }
  }
}

/// The same limit for small inputs and large weights.
TEST_P(Kernels, InputsAtTheLimitOfSixteenBits) {
  for (const double x : {0, 16, 17, 21, 22, 32, 33, 64, 65}) {
    // Zeros keep the mean low, which asks for long chains.
    std::vector<double> bursts(17, x);
    bursts.resize(97);
    for (const std::vector<double>& inputs : {std::vector{x}, {-x}, {x - 1, x, 0, -x, 1}, bursts}) {
      const Layer layer{.input{1, 403, 3, 5}, .filters = 75, .from = kS8};
      check(formatted("{}, inputs from {}", name_of(layer), inputs.front()),
            sums_program(layer, inputs, {127, 127, 127, -128, 127}));
    }
  }
}

TEST_P(Kernels, Float32Convolutions) {
  for (Layer layer : one_of_each_family()) {
    layer.from = kF32;
    layer.to = {kF32};
    check(name_of(layer), program_of(layer));
    if (layer.input[1] <= 4) layer.from = planar(kF32);
    layer.to = {kShiftedU8, with_layout(kF32, layer.filters + 1)};
    layer.residual = kF32;
    layer.activation = {Activation::Kind::Silu, 1};
    check(name_of(layer), program_of(layer));
  }
  for (const Layer& layer : std::vector<Layer>{
           {.input{3, 301, 1, 1}, .filters = 10, .from = kF32, .to{with_layout(kF32, 10)}},
           {.input{1, 13, 9, 9}, .filters = 65, .window = square(5, 1, 2), .from = kF32, .to{kF32}},
           {.input{1, 7, 9, 9}, .filters = 21, .window = square(3, 2), .groups = 7, .from = kF32, .to{kF32}}}) {
    check(name_of(layer), program_of(layer));
  }
}

TEST_P(Kernels, Float16Convolutions) {
  std::vector<Layer> layers = one_of_each_family();
  layers.insert(layers.end(), {{{3, 301, 1, 1}, 10}, {{1, 13, 9, 9}, 65, square(5, 1, 2)}, {{2, 128, 9, 9}, 136}});
  for (Layer layer : layers) {
    layer.from = kF16;
    layer.to = {kF16};
    check(name_of(layer), program_of(layer));
    layer.to = {kS8, kF32};
    layer.residual = kF16;
    layer.activation = relu();
    check(name_of(layer), program_of(layer));
  }
}

/// Two pointwise layers that a back end may fuse. The second's input is taken from the first.
TestProgram pair_program(const Layer& first, Layer second, bool keeps_middle) {
  TestProgram program;
  const auto add = [&](const Layer& layer, const Operand& input, bool shown) {
    const Shape shape = output_shape(layer);
    std::vector<Operand> inputs{input};
    if (layer.residual) inputs.push_back(program.input(shape, channels_last(*layer.residual, layer.filters)));
    Form form = channels_last(layer.to[0], layer.filters);
    form.owns_gaps = true;
    const Operand output = shown ? program.output(shape, form) : program.scratch(shape, form);
    program.add(random_convolution(program, layer), inputs, {output});
    return output;
  };
  const Operand middle = add(first, program.input(first.input, input_form(first)), keeps_middle);
  second.input = middle.shape;
  add(second, middle, true);
  program.allow_error(2e-3);  // A level of the middle may round the other way.
  return program;
}

TEST_P(Kernels, PairsOfPointwiseLayers) {
  const Activation gelu{Activation::Kind::Gelu};
  for (const auto& [first, second] : std::vector<std::pair<Layer, Layer>>{
           {{.input{1, 16, 271, 257}, .filters = 72, .to{kU8}, .residual = kU8, .activation = relu()},
            {.filters = 16, .to{kU8}, .activation = relu()}},
           {{.input{1, 8, 17001, 1}, .filters = 136, .from = kS8, .activation = gelu},
            {.filters = 24, .to{kF16}, .residual = kF16}},
           {{.input{3, 72, 9, 7}, .filters = 64, .to{kU8}, .residual = kS8, .activation = relu()}, {.filters = 128}},
           {{.input{1, 300, 70, 1}, .filters = 24, .from = kS8}, {.filters = 96, .activation = gelu}},
           {{.input{1, 136, 131, 1}, .filters = 40, .from = kShiftedU8, .to{kShiftedS8}},
            {.filters = 176, .residual = kShiftedS8}}}) {
    for (const bool keeps_middle : {true, false})
      check(name_of(first) + " and another", pair_program(first, second, keeps_middle));
  }
}

struct ExcitationForms {
  Form pooled, means, hidden, gate;
  std::optional<Form> gated;  ///< If it is not the image that is pooled.
  std::optional<Form> residual;
  Form output = kShiftedU8;
  Activation activation = relu();  ///< After the residual.
};

/// Pooling, two products and a gate: steps that a back end may fuse.
TestProgram excitation_program(const Shape& shape, std::int64_t hidden, const ExcitationForms& forms) {
  TestProgram program;
  const auto vector = [&](std::int64_t length, const Form& form) {
    return program.scratch({shape[0], length, 1, 1}, channels_last(form, length));
  };
  const auto image = [&](const Form& form) { return program.input(shape, channels_last(form, shape[1])); };
  const Operand pooled = image(forms.pooled);
  const Operand means = vector(shape[1], forms.means);
  program.add(Pooling{Pooling::Kind::Average, {.kernel = {static_cast<int>(shape[2]), static_cast<int>(shape[3])}}},
              {pooled}, {means});
  const Operand squeezed = vector(hidden, forms.hidden);
  program.add(
      random_convolution(
          program,
          {.input = means.shape, .filters = hidden, .from = forms.means, .activation{Activation::Kind::Silu, 1}}),
      {means}, {squeezed});
  const Operand gates = vector(shape[1], forms.gate);
  program.add(
      random_convolution(
          program,
          {.input = squeezed.shape, .filters = shape[1], .from = forms.hidden, .activation{Activation::Kind::Sigmoid}}),
      {squeezed}, {gates});
  const Operand gated = forms.gated ? image(*forms.gated) : pooled;
  Form result = channels_last(forms.output, shape[1]);
  result.owns_gaps = true;
  if (forms.residual) {
    program.add(Elementwise{Elementwise::Op::Mul, {}, {{Elementwise::Op::Add, forms.activation}}},
                {broadcast(gates, shape), gated, image(*forms.residual)}, {program.output(shape, result)});
  } else {
    program.add(Elementwise{Elementwise::Op::Mul}, {gated, broadcast(gates, shape)}, {program.output(shape, result)});
  }
  return program;
}

TEST_P(Kernels, SqueezeAndExcitation) {
  for (const auto& [shape, hidden] : std::vector<std::pair<Shape, std::int64_t>>{{{3, 72, 9, 7}, 24},
                                                                                 {{1, 16, 57, 55}, 4},
                                                                                 {{2, 1152, 7, 7}, 47},
                                                                                 {{1, 960, 3, 2}, 240},
                                                                                 {{1, 64, 160, 161}, 7},
                                                                                 {{150, 32, 2, 3}, 8}}) {
    for (const ExcitationForms& forms :
         std::vector<ExcitationForms>{{kU8, kShiftedU8, kShiftedS8, {DataType::UInt8, 0, 1.0F / 255}},
                                      {kShiftedS8, kShiftedU8, kShiftedS8, kF32, {}, kS8},
                                      {kU8, kShiftedU8, kU8, kF32, kF16, {}, kF16},
                                      {kS8, kShiftedU8, kS8, kF32, {}, kF16, kS8, {Activation::Kind::Silu, 1}}}) {
      check(formatted("{} through {} to {}", shape_text(shape), hidden, describe(forms.output)),
            excitation_program(shape, hidden, forms));
    }
  }
}

TEST_P(Kernels, SqueezeAndExcitationInHalves) {
  for (const auto& [shape, hidden] : std::vector<std::pair<Shape, std::int64_t>>{
           {{3, 76, 9, 7}, 21}, {{1, 16, 57, 55}, 5}, {{2, 1152, 3, 2}, 47}, {{1, 64, 160, 161}, 7}}) {
    for (const Form& inner : {kF16, kShiftedS8}) {
      TestProgram program = excitation_program(shape, hidden, {kF16, kF16, inner, kF16, {}, kF16, kF16});
      program.allow_error(1e-3);  // A gate may round to the next half.
      check(formatted("{} through {} of {}", shape_text(shape), hidden, describe(inner)), program);
    }
  }
}

/// Quantizes a float NCHW image, convolves it and, if `pool` is given, takes maxima: steps that a back end may fuse.
TestProgram stem_program(const Layer& layer, const std::optional<Window>& pool) {
  TestProgram program;
  const Operand image = program.input(layer.input, kF32);
  const Operand quantized = program.scratch(layer.input, input_form(layer));
  program.add(Elementwise{}, {image}, {quantized});
  const Form form = channels_last(layer.to[0], layer.filters);
  Shape shape = output_shape(layer);
  const Operand features = pool ? program.scratch(shape, form) : program.output(shape, form);
  program.add(random_convolution(program, layer), {quantized}, {features});
  if (!pool) return program;
  for (const int axis : {0, 1}) shape[2 + axis] = window_outputs(*pool, axis, shape[2 + axis], pool->pad[axis]);
  program.add(Pooling{.window = *pool}, {features}, {program.output(shape, form)});
  return program;
}

TEST_P(Kernels, QuantizeConvolveAndPoolAnImage) {
  for (Layer layer : std::vector<Layer>{{{2, 3, 64, 64}, 64, square(7, 2)},
                                        {{1, 3, 45, 71}, 64, square(7, 2)},
                                        {{1, 3, 34, 30}, 24, square(3, 2)},
                                        {.input{1, 3, 21, 468}, .filters = 72, .window = square(5, 2), .to{kF16}},
                                        {.input{2, 1, 37, 24}, .filters = 32, .window{{3, 8}, {2, 2}}, .to{kF32}},
                                        {{3, 1, 28, 28}, 16, square(3)}}) {
    if (is_8bit(layer.to[0].type)) {
      layer.activation = relu();
      layer.to = {kU8};
    }
    for (const Form& from : {with_layout(kS8, 4), planar(kShiftedU8)}) {
      layer.from = from;
      check(name_of(layer), stem_program(layer, std::nullopt));
      check(name_of(layer) + ", pool 3", stem_program(layer, square(3, 2)));
      check(name_of(layer) + ", pool 2", stem_program(layer, square(2, 2)));
    }
  }
}

}  // namespace
}  // namespace octile::testing
