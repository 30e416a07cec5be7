// Tiling, packing and fusion for the GPU, checked without one.

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "core/hash.h"
#include "core/tensors.h"
#include "engine/cuda/plan/in_place.h"
#include "engine/cuda/plan/operands.h"
#include "engine/cuda/plan/packing.h"
#include "engine/cuda/plan/problem.h"
#include "support/fixtures.h"

namespace octile::cuda {
namespace {

struct Layer {
  Shape input;
  std::int64_t filters = 0;
  Window window;
  int groups = 1;
  int far_pad = 0;
};

Operand channels_last(int buffer, DataType type, const Shape& shape, std::int64_t pitch) {
  return {.type = type,
          .shape = shape,
          .buffer = buffer,
          .strides = {shape[2] * shape[3] * pitch, 1, shape[3] * pitch, pitch}};
}

Step convolution_step(const Layer& layer, int from, int to) {
  const Window& window = layer.window;
  Shape output{layer.input[0], layer.filters};
  for (const int axis : {0, 1}) {
    const int reach = (window.kernel[axis] - 1) * window.dilation[axis] + 1;
    output.push_back((layer.input[2 + axis] + window.pad[axis] + layer.far_pad - reach) / window.stride[axis] + 1);
  }
  const Tensor weights = testing::random_tensor(
      DataType::Int8, {layer.filters, layer.input[1] / layer.groups, window.kernel[0], window.kernel[1]}, 3, -128, 127);
  const Convolution convolution{.window = window,
                                .groups = layer.groups,
                                .weights = weights,
                                .weights_hash = hash_tensor(weights),
                                .weight_scales = std::vector<float>(layer.filters, 1),
                                .bias = std::vector<float>(layer.filters, 0)};
  const std::int64_t pitch = layer.input[1] <= 4 ? 4 : round_up(layer.input[1], 16);
  return {.operation = convolution,
          .inputs = {channels_last(from, DataType::Int8, layer.input, pitch)},
          .outputs = {channels_last(to, DataType::UInt8, output, round_up(layer.filters, 16))}};
}

Program program_of(const Layer& layer) {
  return {.buffers = {{Buffer::Kind::Input}, {Buffer::Kind::Output}}, .steps = {convolution_step(layer, 0, 1)}};
}

/// Stands in for the device's memory.
struct HostMemory {
  Tensor activations;
  std::map<std::string, Bytes> tables;

  Memory memory() {
    return {.buffer = [this](int /*buffer*/) { return static_cast<std::byte*>(activations.data()); },
            .table =
                [this](const std::string& key, const std::function<Bytes()>& make) {
                  if (!tables.contains(key)) tables[key] = make();
                  return tables[key].data();
                }};
  }
};

/// The byte that TMA delivers for a position of the map's walk, displaced by `tap`.
int loaded_value(const InputMap& map, std::uint64_t position, const Extent& tap, std::uint64_t channel) {
  std::array<std::uint64_t, 4> at{channel, position, 0, 0};
  if (map.windows) {
    const std::uint64_t width = (map.lengths[1] + map.upper_corner[0] - map.lower_corner[0] - 1) / map.step[0] + 1;
    const std::uint64_t height = (map.lengths[2] + map.upper_corner[1] - map.lower_corner[1] - 1) / map.step[1] + 1;
    at = {channel, position % width * map.step[0] + map.lower_corner[0] + tap.x,
          position / width % height * map.step[1] + map.lower_corner[1] + tap.y, position / width / height};
  }
  if (!std::equal(at.begin(), at.begin() + map.rank, map.lengths.begin(), std::less())) return 0;
  const std::array<std::uint64_t, 4>& strides = map.byte_strides;
  return static_cast<std::int8_t>(map.data[at[0] + at[1] * strides[0] + at[2] * strides[1] + at[3] * strides[2]]);
}

/// What the warpgroup kernel accumulates for an output pixel and a column, following its arguments.
int modelled_sum(const Launch& launch, const Shape& pixel, int column) {
  const auto& a = std::get<WarpgroupConvolution>(launch.arguments);
  const int tile_columns = kWarpgroupTiles[launch.variant].columns;
  const int first_filter = column / tile_columns * tile_columns;
  const int first_channel = first_filter / static_cast<int>(a.groups.filters.value) * a.groups.depth / 16 * 16;
  const std::int64_t position = (pixel[0] * a.positions.height.value + pixel[1]) * a.positions.width.value + pixel[2];
  const int taps = a.taps.kernel.y * a.taps.kernel.x;
  int sum = 0;
  for (int block = 0; block < a.slices * taps; ++block) {
    const int tap = block % taps;
    const Extent shift{tap / a.taps.kernel.x * a.taps.dilation.y, tap % a.taps.kernel.x * a.taps.dilation.x};
    for (int byte = 0; byte < a.slice_bytes; ++byte) {
      const int channel = first_channel + block / taps * a.slice_channels + byte;
      const int value =
          a.halo ? loaded_value(launch.input_maps[0], position + a.tap_offsets[tap] * 16 / a.slice_bytes, {}, channel)
                 : loaded_value(launch.input_maps[0], position, shift, channel);
      const int at = block * a.weight_block_pitch + column * a.slice_bytes + byte;
      sum += value * static_cast<std::int8_t>(a.weights[at ^ (at / 128 % (a.slice_bytes / 16) * 16)]);
    }
  }
  return sum;
}

int direct_sum(const Step& step, const Tensor& activations, const Shape& pixel, int filter) {
  const auto& convolution = std::get<Convolution>(step.operation);
  const Window& window = convolution.window;
  const Operand& input = step.inputs[0];
  const Shape& shape = convolution.weights.shape();
  const std::int8_t* weight = &convolution.weights.values<std::int8_t>()[filter * shape[1] * shape[2] * shape[3]];
  int sum = 0;
  for (int depth = 0; depth < shape[1]; ++depth) {
    const std::int64_t channel = filter / (shape[0] / convolution.groups) * shape[1] + depth;
    for (int tap = 0; tap < shape[2] * shape[3]; ++tap, ++weight) {
      const std::int64_t y = pixel[1] * window.stride[0] + tap / shape[3] * window.dilation[0] - window.pad[0];
      const std::int64_t x = pixel[2] * window.stride[1] + tap % shape[3] * window.dilation[1] - window.pad[1];
      if (y < 0 || y >= input.shape[2] || x < 0 || x >= input.shape[3]) continue;
      const std::int64_t at = pixel[0] * input.strides[0] + y * input.strides[2] + x * input.strides[3] + channel;
      sum += *weight * activations.values<std::int8_t>()[at];
    }
  }
  return sum;
}

std::vector<Layer> varied_layers() {
  const Window same{.kernel = {3, 3}, .pad = {1, 1}};
  return {{{2, 64, 9, 7}, 64, same, 1, 1},
          {{2, 40, 6, 11}, 100, {.kernel = {3, 3}, .pad = {2, 0}}, 1, 2},
          {{3, 144, 5, 5}, 24},
          {{2, 32, 9, 8}, 48, {{3, 3}, {2, 2}, {1, 1}, {1, 1}}},
          {{2, 16, 8, 9}, 32, {{2, 3}, {1, 1}, {3, 2}, {1, 3}}},
          {{2, 120, 4, 5}, 90, same, 5, 1},
          {{1, 72, 6, 6}, 72, {.kernel = {5, 5}, .pad = {2, 2}}, 72, 2},
          {{32, 64, 28, 28}, 256, same, 1, 1}};
}

/// The pixels at the corners of the first and last image, where padding and wrapping matter.
std::vector<Shape> corner_pixels(const Shape& output) {
  std::vector<Shape> pixels;
  pixels.reserve(8);
  for (int corner = 0; corner < 8; ++corner) {
    pixels.push_back({corner / 4 * (output[0] - 1), corner / 2 % 2 * (output[2] - 1), corner % 2 * (output[3] - 1)});
  }
  return pixels;
}

TEST(CudaPlan, DivisorsDivide) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    const std::uint64_t value = std::max<std::uint64_t>(1, (random() >> 1U) >> (trial % 31));
    const std::uint64_t number = trial % 3 == 0 ? 0x7FFFFFFF : random() >> 1U;
    const Divisor by = divisor(static_cast<std::int64_t>(value));
    ASSERT_EQ(((number * by.multiplier >> 32U) + number) >> by.shift, number / value) << number << " / " << value;
  }
}

TEST(CudaPlan, EachThreadGetsRunsOfNeighbouringFilters) {
  for (const int run : {4, 8, 16}) {
    for (int thread = 0; thread < 4; ++thread) {
      for (int held = 0; held < 32; ++held) {
        const int column = held / 2 * 8 + thread * 2 + held % 2;
        EXPECT_EQ(filter_in({128, 128, run}, column), (held / run * 4 + thread) * run + held % run);
      }
    }
  }
}

TEST(CudaPlan, WarpgroupLaunchesDescribeTheConvolution) {
  std::mt19937 random(2);
  std::set<bool> halos;
  for (const Layer& layer : varied_layers()) {
    const Program program = program_of(layer);
    const Step& step = program.steps[0];
    HostMemory host{testing::random_tensor(DataType::Int8, {layer.input[0] * step.inputs[0].strides[0]}, 5, -128, 127)};
    const std::vector<Task> tasks = plan_tasks(program, {});
    for (const Candidate& candidate : tasks[0].candidates) {
      if (!candidate.name.starts_with("wgmma")) continue;
      const Launch launch = candidate.bind(host.memory());
      const auto& a = std::get<WarpgroupConvolution>(launch.arguments);
      halos.insert(a.halo);
      const int tile = kWarpgroupTiles[launch.variant].columns;
      const Columns columns = columns_of(step, tile, run_length(a.epilogue.path, tile));
      for (const Shape& pixel : corner_pixels(step.outputs[0].shape)) {
        const auto column = static_cast<int>(random() % columns.count);
        const int filter = filter_in(columns, column);
        ASSERT_EQ(modelled_sum(launch, pixel, column),
                  filter < layer.filters ? direct_sum(step, host.activations, pixel, filter) : 0)
            << candidate.name << ", pixel " << shape_text(pixel);
      }
    }
  }
  EXPECT_EQ(halos.size(), 2U);
}

/// What the band kernel accumulates for an output pixel and a column, following its arguments.
int modelled_band_sum(const Launch& launch, const Shape& pixel, int column) {
  const auto& a = std::get<BandConvolution>(launch.arguments);
  const int width = kBandTiles[launch.variant].columns;
  const int first_filter = column & -(width << a.across_bits);
  const int first_byte = first_filter / static_cast<int>(a.groups.filters.value) * a.groups.depth / 16 * 16;
  const std::int64_t corner =
      (pixel[0] * a.positions.height.value + pixel[1]) * a.positions.width.value + pixel[2] - a.lead;
  int sum = 0;
  for (int index = 0; index < a.steps << a.split_bits; ++index) {
    const int step = index % a.steps;
    const auto place = static_cast<int>(a.places[step % a.slice_steps]);
    const int tap = place % kBandMostTaps;
    const std::int64_t y = pixel[1] + tap / a.taps.kernel.x * a.taps.dilation.y - a.taps.pad.y;
    const std::int64_t x = pixel[2] + tap % a.taps.kernel.x * a.taps.dilation.x - a.taps.pad.x;
    if (tap == kBandMostTaps - 1 || y < 0 || y >= a.positions.height.value || x < 0 || x >= a.positions.width.value)
      continue;
    const int offset = place / kBandMostTaps + index / a.steps * 32;
    const std::byte* weights = a.weights + ((column / width * a.steps << a.split_bits) + index) * width * 32;
    for (int k = 0; k < 32; ++k) {
      const int byte = first_byte + step / a.slice_steps * a.slice_bytes + offset % a.row_bytes + k;
      if (byte >= a.channel_bytes) continue;
      const int word = column % width / 16 * 128 + (column % 8 * 4 + k % 16 / 4) * 4 + column % 16 / 8 * 2 + k / 16;
      sum += static_cast<std::int8_t>(a.input[(corner + offset / a.row_bytes) * a.pixel_bytes + byte]) *
             static_cast<std::int8_t>(weights[word * 4 + k % 4]);
    }
  }
  return sum;
}

TEST(CudaPlan, BandLaunchesDescribeTheConvolution) {
  std::mt19937 random(2);
  std::set<int> splits;
  std::vector<Layer> layers = varied_layers();
  layers.push_back({{1, 300, 7, 5}, 70, {.kernel = {3, 3}, .dilation = {2, 1}, .pad = {2, 1}}, 1, 1});
  layers.push_back({{2, 328, 4, 5}, 70, {.kernel = {3, 3}, .pad = {1, 1}}, 1, 1});
  for (const Layer& layer : layers) {
    const Program program = program_of(layer);
    const Step& step = program.steps[0];
    HostMemory host{testing::random_tensor(DataType::Int8, {layer.input[0] * step.inputs[0].strides[0]}, 5, -128, 127)};
    const std::vector<Task> tasks = plan_tasks(program, {KernelSet::Ampere, 108, 163 << 10});
    for (const Candidate& candidate : tasks[0].candidates) {
      if (!candidate.name.starts_with("band")) continue;
      const Launch launch = candidate.bind(host.memory());
      const auto& a = std::get<BandConvolution>(launch.arguments);
      splits.insert(a.split_bits);
      const int width = kBandTiles[launch.variant].columns;
      const Columns columns = columns_of(step, width << a.across_bits, run_length(a.epilogue.path, width));
      for (const Shape& pixel : corner_pixels(step.outputs[0].shape)) {
        const auto column = static_cast<int>(random() % columns.count);
        const int filter = filter_in(columns, column);
        ASSERT_EQ(modelled_band_sum(launch, pixel, column),
                  filter < layer.filters ? direct_sum(step, host.activations, pixel, filter) : 0)
            << candidate.name << ", pixel " << shape_text(pixel);
      }
    }
  }
  EXPECT_EQ(splits.size(), 4U);
}

TEST(CudaPlan, PointwiseLayersShareAKernelWhereTilesAreMany) {
  for (const std::int64_t batch : {1, 32}) {
    for (const Buffer::Kind middle : {Buffer::Kind::Scratch, Buffer::Kind::Output}) {
      Program program{.buffers = {{Buffer::Kind::Input}, {Buffer::Kind::Output}, {middle}},
                      .steps = {convolution_step({{batch, 64, 56, 56}, 256}, 0, 2),
                                convolution_step({{batch, 256, 56, 56}, 64}, 2, 1)}};
      program.steps[1].inputs = program.steps[0].outputs;
      const std::vector<Task> tasks = plan_tasks(program, {});
      ASSERT_EQ(tasks.size(), batch == 1 ? 2U : 1U);
      if (batch == 1) continue;
      HostMemory host{Tensor(DataType::UInt8, {16})};
      const auto a = std::get<WarpgroupPair>(tasks[0].candidates[0].bind(host.memory()).arguments);
      const bool is_kept = middle == Buffer::Kind::Output;
      EXPECT_EQ(a.layers[0].epilogue.outputs[0].view.data != nullptr, is_kept);
      EXPECT_EQ(std::ranges::count(tasks[0].buffers, 2) > 0, is_kept);
    }
  }
}

TEST(CudaPlan, APairDoesNotOverwriteRowsThatOtherTilesRead) {
  Program program{
      .buffers = {{}, {}, {}},
      .steps = {convolution_step({{1, 64, 200, 1}, 32}, 0, 2), convolution_step({{1, 32, 200, 1}, 64}, 2, 1)}};
  program.steps[1].inputs = {program.steps[0].outputs[0], program.steps[0].inputs[0]};
  EXPECT_EQ(plan_tasks(program, {}).size(), 1U);
  program.steps[1].inputs[1].offset = 64;
  EXPECT_EQ(plan_tasks(program, {}).size(), 2U);
}

TEST(CudaPlan, OnlyStreamsThatDoNotNeedEachOtherShareALaunch) {
  const auto copy = [](int from, int to) {
    const auto operand = [](int buffer) { return channels_last(buffer, DataType::Float16, {2, 64, 5, 5}, 64); };
    return Step{.operation = Elementwise{}, .inputs = {operand(from)}, .outputs = {operand(to)}};
  };
  const Program program{.buffers = {{Buffer::Kind::Input}, {Buffer::Kind::Output}, {Buffer::Kind::Output}, {}, {}},
                        .steps = {copy(0, 3), copy(0, 4), copy(3, 1), copy(4, 2)}};
  const std::vector<Task> tasks = plan_tasks(program, {});
  ASSERT_EQ(tasks.size(), 2U);
  EXPECT_EQ(tasks[0].steps, (std::vector{0, 1}));
  EXPECT_EQ(tasks[0].buffers, (std::vector{0, 3, 0, 4}));
}

TEST(CudaPlan, EveryCardHasCandidatesThatFitIt) {
  std::vector<Layer> layers = varied_layers();
  layers.push_back({{4, 3, 64, 300}, 64, {{7, 7}, {2, 2}, {1, 1}, {3, 3}}});
  layers.push_back({{1, 3, 200, 200}, 8, {{100, 100}, {50, 50}}});
  layers.push_back({{1, 16, 300, 300}, 16, {{2, 2}, {9, 9}, {200, 200}}});
  for (const Machine& machine :
       {Machine{}, Machine{KernelSet::Ampere, 28, 99 << 10}, Machine{KernelSet::Turing, 40, 64 << 10}}) {
    for (const Layer& layer : layers) {
      const Program program = program_of(layer);
      const Task task = plan_tasks(program, machine)[0];
      ASSERT_FALSE(task.candidates.empty()) << problem_of(program, task);
      HostMemory host;
      std::set<std::string> names;
      for (const Candidate& candidate : task.candidates) {
        const Launch launch = candidate.bind(host.memory());
        EXPECT_TRUE(names.insert(candidate.name).second) << candidate.name;
        EXPECT_LE(launch.shared_bytes, machine.shared_bytes_per_block) << candidate.name;
        EXPECT_LE(launch.threads, 1024) << candidate.name;
        EXPECT_TRUE(machine.kernels == KernelSet::Hopper || launch.input_maps.empty()) << candidate.name;
      }
    }
  }
}

/// Quantization of a planar image, a 7x7 convolution and max pooling.
Program stem_program() {
  const Step convolution = convolution_step({{1, 3, 32, 32}, 64, {{7, 7}, {2, 2}, {1, 1}, {3, 3}}, 1, 3}, 2, 3);
  const Operand image{.shape = {1, 3, 32, 32}, .buffer = 0, .strides = dense_strides({1, 3, 32, 32})};
  const Step conversion{.operation = Elementwise{}, .inputs = {image}, .outputs = convolution.inputs};
  const Step pooling{.operation = Pooling{.window = {{3, 3}, {2, 2}, {1, 1}, {1, 1}}},
                     .inputs = convolution.outputs,
                     .outputs = {channels_last(1, DataType::UInt8, {1, 64, 8, 8}, 64)}};
  return {.buffers = {{Buffer::Kind::Input}, {Buffer::Kind::Output}, {}, {}},
          .steps = {conversion, convolution, pooling}};
}

TEST(CudaPlan, AStemIsOneKernelWithoutBuffersBetween) {
  const Program program = stem_program();
  const std::vector<Task> tasks = plan_tasks(program, {});
  ASSERT_EQ(tasks.size(), 1U);
  EXPECT_EQ(tasks[0].steps, (std::vector{0, 1, 2}));
  EXPECT_EQ(tasks[0].buffers, (std::vector{0, 1}));
}

TEST(CudaPlan, PoolingStaysApartWhereFusingWouldChangeResults) {
  Program regridded = stem_program();
  regridded.steps[2].outputs[0].grid.scale = 0.3F;
  Program negated = stem_program();
  std::get<Convolution>(negated.steps[1].operation).weight_scales[5] = -1;
  Program visible = stem_program();
  visible.buffers[3].kind = Buffer::Kind::Output;
  for (const Program& program : {regridded, negated, visible}) {
    const std::vector<Task> tasks = plan_tasks(program, {});
    ASSERT_EQ(tasks.size(), 2U);
    EXPECT_EQ(tasks[1].steps, std::vector{2});
  }
}

TEST(CudaPlan, OnlyAResidualThatNothingElseNeedsIsOverwritten) {
  const auto layer = [](int from, int to, int residual) {
    Step step = convolution_step({{1, 16, 4, 4}, 16}, from, to);
    if (residual >= 0) step.inputs.push_back(channels_last(residual, DataType::UInt8, {1, 16, 4, 4}, 16));
    return step;
  };
  const auto written = [](std::vector<Step> steps) {
    Program program{.buffers = std::vector<Buffer>(6), .steps = std::move(steps)};
    program.buffers[0].kind = Buffer::Kind::Input;
    program.buffers[1].kind = Buffer::Kind::Output;
    std::vector<int> buffers;
    buffers.reserve(program.steps.size());
    for (const Step& step : program.steps) buffers.push_back(residuals_in_place(program)[step.outputs[0].buffer]);
    return buffers;
  };
  EXPECT_EQ(written({layer(0, 2, -1), layer(0, 3, 2), layer(0, 4, 3), layer(0, 1, 4)}), (std::vector{2, 2, 2, 1}));
  EXPECT_EQ(written({layer(0, 2, -1), layer(0, 3, 2), layer(2, 1, 3)}), (std::vector{2, 3, 1}));
  EXPECT_EQ(written({layer(0, 2, 0), layer(2, 3, 2), layer(3, 1, -1)}), (std::vector{2, 3, 1}));
}

TEST(CudaPlan, CloseSizesShareAChoice) {
  const auto problem = [](std::int64_t rows) {
    const Program program = program_of({{rows, 64, 1, 1}, 64});
    return problem_of(program, plan_tasks(program, {})[0]);
  };
  EXPECT_EQ(problem(120), problem(128));
  EXPECT_NE(problem(64), problem(128));
}

TEST(CudaPlan, NewSizesBorrowTheNearestChoiceOfTheirKind) {
  KernelChoices choices;
  for (const auto& [rows, filters] : {std::pair(16, 64), {128, 64}, {1024, 64}, {200, 640}}) {
    const Program program = program_of({{rows, 64, 1, 1}, filters});
    choices[problem_of(program, plan_tasks(program, {})[0])] = std::to_string(rows);
  }
  const Program program = program_of({{200, 64, 1, 1}, 64});
  const std::vector<TimedChoice> timed = choices_of_kind(choices, kind_of(program, plan_tasks(program, {})[0]));
  EXPECT_EQ(timed.size(), 3U);
  EXPECT_EQ(nearest_choice(timed, problem_size(program.steps[0])).candidate, "128");
  EXPECT_EQ(nearest_choice(timed, 400).candidate, "1024");
}

TEST(CudaPlan, AKernelThatWasChosenForOtherSizesIsFoundByItsName) {
  const Program large = program_of({{64, 64, 56, 56}, 64, {{3, 3}, {1, 1}, {1, 1}, {1, 1}}, 1, 1});
  const Program small = program_of({{32, 64, 40, 56}, 64, {{3, 3}, {1, 1}, {1, 1}, {1, 1}}, 1, 1});
  for (const Task task = plan_tasks(large, {})[0]; const Candidate& chosen : task.candidates) {
    const std::array<std::string_view, 1> wanted{chosen.name};
    const std::vector<Candidate> candidates = plan_tasks(small, {}, wanted)[0].candidates;
    EXPECT_EQ(candidates[most_alike(candidates, chosen.name)].name, chosen.name);
  }
  EXPECT_EQ(most_alike({{"mma 32 *1"}, {"mma 64 *1"}, {"mma 64 *2"}, {"wgmma 64 *1"}}, "mma 64 *3"), 2U);
}

TEST(CudaPlan, TensorsBeyond32BitIndicesAreRefused) {
  EXPECT_FALSE(refusal(convolution_step({{1 << 10, 16, 256, 256}, 16}, 0, 1), {}));
  EXPECT_TRUE(refusal(convolution_step({{1 << 11, 16, 256, 256}, 16}, 0, 1), {}));
}

}  // namespace
}  // namespace octile::cuda
