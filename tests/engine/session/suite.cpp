#include "engine/session/suite.h"

#include <algorithm>

#include "core/tensors.h"
#include "engine/cpu/cpu_backend.h"
#include "engine/devices.h"
#include "engine/ort/ort_session.h"

namespace octile::testing {
namespace {

std::vector<Device> all_devices() {
  std::vector<Device> devices{{"mock"}, {"mock", "auto", FloatPrecision::Fp16}, {"cuda", "auto", FloatPrecision::Fp16}};
  for (const std::string& kernels : cpu::available_kernel_sets()) devices.push_back({"cpu", kernels});
  for (const char* kernels : {"sm90", "sm80", "sm75"}) devices.push_back({"cuda", kernels});
  return devices;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Device& device) {
  return stream << device.name << "_" << (device.precision == FloatPrecision::Fp16 ? "fp16" : device.kernels);
}

void OnDevice::SetUp() {
  try {
    const Device& device = GetParam();
    backend_ = device.name == "mock" ? std::make_unique<MockDevice>()
                                     : open_backend({.device = device.name, .threads = 2, .kernels = device.kernels});
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
}

Session OnDevice::open(const Model& model, bool allow_fallback) const {
  return {
      model, {.threads = 1, .float_precision = GetParam().precision, .allow_fallback = allow_fallback}, backend_, {}};
}

double OnDevice::least_sqnr(const Model& model) const {
  const auto is_half = [](const auto& entry) { return entry.second.type() == DataType::Float16; };
  const bool half = GetParam().precision == FloatPrecision::Fp16 || std::ranges::any_of(model.graph.constants, is_half);
  if (std::ranges::count(model.graph.nodes, "QuantizeLinear", &Node::op) > 0) return half ? 27 : 38;
  if (!half) return 100;
  // Rounding adds up with depth: ONNX Runtime gives 45 dB on FastestDet's 70 layers once their operands are halves.
  return std::ranges::count(model.graph.nodes, "Conv", &Node::op) > 50 ? 42 : 48;
}

void OnDevice::check(const Model& model, bool allow_fallback) const {
  const TensorMap feed = random_feed(model);
  const TensorMap expected = reference_outputs(model, feed);
  EXPECT_EQ(error_of([&] { expect_close(expected, open(model, allow_fallback).run(feed), least_sqnr(model)); }),
            "(no error)");
}

TensorMap random_feed(const Model& model, std::int64_t dynamic, std::uint32_t seed) {
  TensorMap feed;
  for (TensorSpec input : model.graph.inputs) {
    std::ranges::replace(input.shape, -1, dynamic);
    const float bound = is_8bit(input.type) ? 127 : 2;
    feed[input.name] =
        random_tensor(input.type, input.shape, seed++, input.type == DataType::UInt8 ? 0 : -bound, bound);
  }
  return feed;
}

TensorMap reference_outputs(const Model& model, const TensorMap& feed) {
  return OrtSession(model, {.threads = 1, .optimize = false}).run(feed);
}

void expect_close(const TensorMap& expected, const TensorMap& actual, double least_sqnr) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, value] : expected) {
    EXPECT_EQ(type_name(actual.at(name).type()), type_name(value.type())) << name;
    EXPECT_GE(sqnr_between(value, actual.at(name)), least_sqnr) << name;
  }
}

Mocked::Mocked(const Model& model, const EngineOptions& options) : session(model, options, device, {}) {}

std::vector<LayerReport> Mocked::layers() {
  device->computes = false;
  return session.inspect(random_feed(session.model()));
}

std::string listing(const std::vector<LayerReport>& layers) {
  std::string text;
  for (const LayerReport& layer : layers) {
    text += layer.name + " (" + layer.kernel + ", " + layer.precision + ") " + layer.reason + "\n";
  }
  return text;
}

std::int64_t count_copies(const std::vector<LayerReport>& layers) {
  return std::ranges::count(layers, "copy", &LayerReport::kernel);
}

INSTANTIATE_TEST_SUITE_P(All, OnDevice, ::testing::ValuesIn(all_devices()), ::testing::PrintToStringParamName());

}  // namespace octile::testing
