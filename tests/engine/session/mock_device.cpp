#include "engine/session/mock_device.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/hash.h"
#include "core/tensors.h"
#include "engine/kernels/oracle.h"

namespace octile::testing {
namespace {

/// Reads as NaN in both float types.
constexpr std::uint8_t kGarbage = 0xFF;

bool lies_inside(const Operand& operand, const Buffer& buffer) {
  if (operand.shape.empty() || operand.shape.size() > kMaxRank || operand.strides.size() != operand.shape.size())
    return false;
  std::int64_t last = operand.offset;
  for (std::size_t axis = 0; axis < operand.shape.size(); ++axis) {
    if (operand.shape[axis] < 1 || operand.strides[axis] < 0) return false;
    last += (operand.shape[axis] - 1) * operand.strides[axis];
  }
  return operand.offset >= 0 && (last + 1) * element_size(operand.type) <= buffer.bytes;
}

bool has_channels_last(const Operand& operand) { return operand.shape.size() == 4 && operand.strides[1] == 1; }

void check_convolution(const Step& step, const Convolution& convolution) {
  const Operand& input = step.inputs[0];
  const auto aligned = [&](std::int64_t elements) { return elements * element_size(input.type) % 16 == 0; };
  EXPECT_TRUE(is_narrow(step) || (has_channels_last(input) && aligned(input.offset) && aligned(input.strides[0]) &&
                                  aligned(input.strides[2]) && aligned(input.strides[3])));
  const auto evenly_spaced = [&](const Operand& operand) {
    return operand.shape == step.outputs[0].shape && has_channels_last(operand) && pixel_pitch(operand) > 0;
  };
  EXPECT_TRUE(std::ranges::all_of(step.outputs, evenly_spaced));
  EXPECT_TRUE(!residual_of(step) || evenly_spaced(*residual_of(step)));
  if (const Operand& grids = step.inputs.back(); convolution.row_grids) {
    EXPECT_EQ(grids.shape, (Shape{input.shape[0], 2, input.shape[2], input.shape[3]}));
    EXPECT_TRUE(grids.type == DataType::Float32 && has_channels_last(grids) && pixel_pitch(grids) > 0);
    EXPECT_TRUE(input.type == DataType::UInt8 && input.grid == Grid{} && !is_narrow(step));
  }

  const Planes planes = convolution.planes.value_or(Planes{});
  const Shape& weights = convolution.weights.shape();
  EXPECT_TRUE(weights[0] == step.outputs[0].shape[1] * (convolution.gate ? 2 : 1) &&
              weights[1] * convolution.groups == input.shape[1] * planes.kernel);
  EXPECT_EQ(input.shape[0] * planes.outputs, step.outputs[0].shape[0] * planes.inputs);
  EXPECT_TRUE(input.shape[0] % planes.inputs == 0 && (!convolution.planes || convolution.groups == 1));
  EXPECT_TRUE(std::ssize(convolution.bias) == weights[0] && std::ssize(convolution.weight_scales) == weights[0]);
  EXPECT_EQ(is_8bit(input.type) || convolution.input_step != 0, convolution.weights.type() == DataType::Int8);
  EXPECT_TRUE(convolution.input_step == 0 || input.type == DataType::Float32);
  EXPECT_TRUE(!convolution.gate || (convolution.groups == 1 && !residual_of(step) && !convolution.planes &&
                                    step.outputs.size() == 1 && !is_narrow(step)));
  const bool float8 = input.type == DataType::Float8E4M3;
  EXPECT_EQ(float8, convolution.weights.type() == DataType::Float8E4M3);
  EXPECT_TRUE(!float8 || (convolution.groups == 1 && !is_narrow(step) && suits_float8(convolution.window)));
  EXPECT_EQ(convolution.weights_hash, hash_tensor(convolution.weights));
}

void check_normalization(const Step& step, const Normalization& normalization) {
  const Shape& shape = step.inputs[0].shape;
  const auto has_rows = [&](const Operand& operand) {
    const bool holds_grids = normalization.rounds_rows && &operand == &step.outputs.back();
    return operand.shape == Shape{shape[0], holds_grids ? 2 : shape[1]} && operand.strides[1] == 1;
  };
  EXPECT_EQ(std::ssize(normalization.scales), normalization.normalizes ? shape[1] : 0);
  EXPECT_TRUE(has_rows(step.inputs[0]) && std::ranges::all_of(step.outputs, has_rows));
  EXPECT_EQ(normalization.biases.size(), normalization.scales.size());
}

void check_attention(const Step& step) {
  const Operand& output = step.outputs[0];
  ASSERT_TRUE(output.shape.size() == 4 && output.strides[3] == 1);
  Shape keys = output.shape;
  keys[1] = step.inputs[1].shape.at(1);
  keys[2] = step.inputs[1].shape.at(2);
  EXPECT_EQ(output.shape[1] % keys[1], 0);
  for (std::size_t i = 0; i < 3; ++i) {
    const Operand& input = step.inputs[i];
    const auto aligned = [&](std::int64_t elements) {
      return elements * element_size(input.type) % row_alignment(input.shape[3] * element_size(input.type)) == 0;
    };
    Shape expected = i == 0 ? output.shape : keys;
    if (i < 2) expected[3] = step.inputs[0].shape.at(3);
    ASSERT_EQ(input.shape, expected);
    EXPECT_TRUE(input.strides[3] == 1 && aligned(input.offset) &&
                std::all_of(input.strides.begin(), input.strides.end() - 1, aligned));
  }
  if (step.inputs.size() == 3) return;
  const Shape& mask = step.inputs[3].shape;
  EXPECT_EQ(mask, (Shape{mask[0], output.shape[1], output.shape[2], keys[2]}));
  EXPECT_EQ(keys[0] % mask[0], 0);
  EXPECT_TRUE(is_float(step.inputs[3].type));
}

void check_step(const Program& program, const Step& step) {
  SCOPED_TRACE(step.name);
  for (const auto* operands : {&step.inputs, &step.outputs}) {
    for (const Operand& operand : *operands) {
      const Buffer& buffer = program.buffers.at(operand.buffer);
      EXPECT_TRUE(lies_inside(operand, buffer)) << operand.tensor;
      EXPECT_TRUE(operands == &step.inputs || buffer.kind == Buffer::Kind::Scratch ||
                  buffer.kind == Buffer::Kind::Output);
      if (std::holds_alternative<Pooling>(step.operation) || std::holds_alternative<Resample>(step.operation)) {
        EXPECT_TRUE(has_channels_last(operand));
      } else if (const auto* elementwise = std::get_if<Elementwise>(&step.operation)) {
        EXPECT_TRUE(operand.shape == step.outputs[0].shape && elementwise->activation.kind != Activation::Kind::PRelu);
      }
    }
  }
  if (const auto* convolution = std::get_if<Convolution>(&step.operation)) check_convolution(step, *convolution);
  if (const auto* normalization = std::get_if<Normalization>(&step.operation))
    check_normalization(step, *normalization);
  if (std::holds_alternative<Attention>(step.operation)) check_attention(step);
  if (std::holds_alternative<GridSample>(step.operation)) {
    EXPECT_TRUE(has_channels_last(step.inputs[0]) && has_channels_last(step.outputs[0]));
  }
  if (std::holds_alternative<Moments>(step.operation)) {
    const Operand& input = step.inputs[0];
    EXPECT_TRUE((input.shape[1] == 1 || has_channels_last(input)) && pixel_pitch(input) > 0);
  }
  if (std::holds_alternative<Moments>(step.operation) || std::holds_alternative<GroupFactors>(step.operation)) {
    EXPECT_TRUE(step.outputs[0].type == DataType::Float32 && step.outputs[0].strides.back() == 1);
  }
  EXPECT_LE(step.inputs.size(), kMaxInputs);
}

class MockExecutable : public Executable {
 public:
  MockExecutable(MockDevice& device, const Program& program) : device_(device), program_(program) {}

  void resize(std::uint64_t /*key*/) override {
    for (const Step& step : program_.steps) check_step(program_, step);
  }

  void run(std::span<void* const> io, void* stream) override {
    device_.last_stream = stream;
    if (!device_.computes) return;
    Memory memory;
    for (const Buffer& buffer : program_.buffers) {
      std::vector<std::uint8_t>& bytes = memory.emplace_back(buffer.bytes, kGarbage);
      if (buffer.kind == Buffer::Kind::Input)
        std::copy_n(lent(io[memory.size() - 1], buffer), buffer.bytes, bytes.begin());
      if (buffer.kind == Buffer::Kind::Constant) std::memcpy(bytes.data(), buffer.value.data(), bytes.size());
    }
    for (const Step& step : program_.steps) {
      run_oracle(step, memory);
      const std::optional<IndexRange> range = index_range(step);
      for (const double stored : range ? read_stored(*range->indices, memory) : std::vector<double>()) {
        const auto index = static_cast<std::int64_t>(stored);
        if (index < range->lowest || index > range->highest) bad_index_ = index;
      }
    }
    for (std::size_t i = 0; i < io.size(); ++i) {
      if (program_.buffers[i].kind == Buffer::Kind::Output)
        std::ranges::copy(memory[i], lent(io[i], program_.buffers[i]));
    }
  }

  std::optional<std::int64_t> take_bad_index() override { return std::exchange(bad_index_, std::nullopt); }

  [[nodiscard]] std::vector<KernelInfo> kernels() const override {
    std::vector<KernelInfo> kernels(program_.steps.size());
    for (int i = 0; i < std::ssize(kernels); ++i)
      kernels[i] = {is_plain_copy(program_.steps[i]) ? "copy" : "oracle", {i}};
    return kernels;
  }
  std::vector<double> profile(std::span<void* const> /*io*/) override {
    std::vector<double> ms(program_.steps.size(), 1.0);
    return ms;
  }
  [[nodiscard]] std::int64_t memory_bytes() const override { return 0; }

 private:
  std::uint8_t* lent(const void* address, const Buffer& buffer) {
    if (std::ssize(device_.memory(address)) < buffer.bytes) throw std::length_error("a caller's buffer is too small");
    return device_.memory(address).data();
  }

  MockDevice& device_;
  const Program& program_;
  std::optional<std::int64_t> bad_index_;
};

class MockHistogram : public DeviceHistogram {
 public:
  explicit MockHistogram(MockDevice& device) : device_(device) {}

  void add(const void* data, const Shape& shape, int channel_axis) override {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(device_.memory(data)));
    add_to_histogram(histogram_, Tensor::copy_of(DataType::Float32, shape, bytes), channel_axis);
  }
  [[nodiscard]] Histogram result() const override { return histogram_; }

 private:
  MockDevice& device_;
  Histogram histogram_;
};

}  // namespace

std::optional<std::string> MockDevice::refusal(const Step& step) const {
  const auto is_float8 = [](const Operand& operand) { return operand.type == DataType::Float8E4M3; };
  if (std::ranges::count_if(step.inputs, is_float8) >
      static_cast<int>(std::holds_alternative<Convolution>(step.operation)))
    return "only a convolution reads FP8";
  return refuses && refuses(step) ? std::optional<std::string>("the mock refuses it") : std::nullopt;
}

std::unique_ptr<Executable> MockDevice::compile(const Program& program, KernelChoices& choices) {
  for (const Step& step : program.steps) {
    check_step(program, step);
    EXPECT_FALSE(refusal(step).has_value()) << step.name;
  }
  if (choices.emplace("mock steps " + std::to_string(program.steps.size()), "oracle").second) ++tunings;
  programs.push_back(program);
  return std::make_unique<MockExecutable>(*this, program);
}

std::shared_ptr<void> MockDevice::allocate(std::size_t bytes) {
  std::shared_ptr<void> handle = Backend::allocate(1);
  memory_[handle.get()].assign(bytes, kGarbage);
  return handle;
}

void MockDevice::upload(void* device, const void* host, std::size_t bytes) {
  ++uploads;
  ASSERT_GE(memory(device).size(), bytes);
  std::memcpy(memory(device).data(), host, bytes);
}

void MockDevice::download(void* host, const void* device, std::size_t bytes) {
  ++downloads;
  ASSERT_GE(memory(device).size(), bytes);
  std::memcpy(host, memory(device).data(), bytes);
}

std::unique_ptr<DeviceHistogram> MockDevice::make_histogram() { return std::make_unique<MockHistogram>(*this); }

}  // namespace octile::testing
