// Seeded random networks through each stage, against ONNX Runtime with optimizations off.
// OCTILE_SEEDS=FIRST:COUNT runs other seeds, and OCTILE_KEEP_MODELS=FOLDER saves the models that fail.

#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <future>
#include <random>
#include <sstream>

#include "conformance/on_each_device.h"
#include "conformance/random_graph.h"
#include "core/error.h"
#include "core/files.h"
#include "core/tensors.h"
#include "data/numpy.h"
#include "engine/ort/ort_session.h"
#include "engine/session.h"
#include "graph/onnx_io.h"
#include "graph/simplify.h"
#include "octile/quantize.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

/// Float sums in another order.
constexpr double kFloatNoise = 1e-5;
/// A value next to a rounding boundary may land one step away, which later layers spread. A wrong rounding, zero point
/// or border would move most values by a step of 0.01 to 0.03.
constexpr double kRoundingNoise = 3e-3;

/// Whether each output's RMS error is within `tolerance` of its RMS value, or of 1 if that is larger.
::testing::AssertionResult are_close(const TensorMap& expected, const TensorMap& actual, double tolerance) {
  for (const auto& [name, wanted] : expected) {
    double power = 0;
    for (const float value : wanted.values<float>()) power += value * value / static_cast<double>(wanted.size());
    const double sqnr = sqnr_between(wanted, actual.at(name));
    const double error = power > 0 ? std::sqrt(power) * std::pow(10, -sqnr / 20) : 0;
    const bool close = power > 0
                           ? error <= tolerance * std::max(1.0, std::sqrt(power))
                           : static_cast<bool>(outputs_match({{name, wanted}}, {{name, actual.at(name)}}, tolerance));
    if (!close)
      return ::testing::AssertionFailure() << name << " has an RMS error of " << error << ", " << sqnr << " dB";
  }
  return ::testing::AssertionSuccess();
}

using Check = std::function<::testing::AssertionResult(const Model&)>;

void for_each_graph(std::uint32_t count, Numbers numbers, const Check& check) {
  std::uint32_t first = 1;
  if (const char* chosen = std::getenv("OCTILE_SEEDS")) (std::istringstream(chosen) >> first).ignore() >> count;
  for (std::uint32_t seed = first; seed < first + count; ++seed) {
    const Model model = random_graph(seed, numbers);
    ::testing::AssertionResult result = ::testing::AssertionSuccess();
    try {
      result = check(model);
    } catch (const std::exception& failure) {
      result = ::testing::AssertionFailure() << failure.what();
    }
    EXPECT_TRUE(result) << "seed " << seed << ": " << operators_of(model);
    if (const char* folder = std::getenv("OCTILE_KEEP_MODELS"); folder && !result) {
      save_model(model, formatted("{}/{}-{}.onnx", folder, numbers == Numbers::Float ? "float" : "quantized", seed));
    }
  }
}

::testing::AssertionResult simplifies_faithfully(const Model& model, double tolerance) {
  Model simple = model;
  simplify(simple, evaluate_constants);
  const TensorMap feed = random_feed(model.graph);
  specialize(simple, shapes_of(feed), evaluate_constants);
  const TensorMap expected = run_in_stock_runtime(serialize_model(model), feed);
  for (const TensorSpec& output : simple.graph.outputs) {
    if (output.shape != expected.at(output.name).shape())
      return ::testing::AssertionFailure() << "wrong shape of " << output.name;
  }
  return are_close(expected, run_in_stock_runtime(serialize_model(simple), feed), tolerance);
}

/// One session at two batch sizes, so that the second program reuses the first one's weights.
::testing::AssertionResult runs_faithfully(const Model& model, const EngineOptions& options, double tolerance) {
  Session session(model, options);
  for (const std::int64_t batch : {3, 1}) {
    const TensorMap feed = random_feed(model.graph, batch);
    auto result = are_close(run_in_stock_runtime(serialize_model(model), feed), session.run(feed), tolerance);
    if (!result) return result << " at batch " << batch;
  }
  return ::testing::AssertionSuccess();
}

/// One engine over a sequence of batches, heights and widths, and then two of its contexts at once. Where the oracle
/// refuses a shape, so must the engine.
::testing::AssertionResult follows_shapes(Model model, const EngineOptions& options, double tolerance, int& served) {
  const Shape first = std::exchange(model.graph.inputs[0].shape, {-1, model.graph.inputs[0].shape[1], -1, -1});
  model.graph.specs.clear();
  for (TensorSpec& output : model.graph.outputs) output = {output.name, output.type};
  const OrtSession oracle(model, {.threads = 1, .optimize = false});
  Session session(model, options);
  std::mt19937 random(model.graph.nodes.size());
  std::vector<std::pair<TensorMap, TensorMap>> runs;
  for (int turn = 0; turn < 6; ++turn) {
    const auto grown = [&](std::int64_t length) { return length + (turn % 3 == 0 ? 6 * turn / 3 : random() % 9); };
    const Shape shape{static_cast<std::int64_t>(2 + random() % 2), first[1], static_cast<std::int64_t>(grown(first[2])),
                      static_cast<std::int64_t>(grown(first[3]))};
    const TensorMap feed{{"x", random_tensor(DataType::Float32, shape, turn, -1, 1)}};
    TensorMap expected;
    TensorMap actual;
    const bool fits = error_of([&] { expected = oracle.run(feed); }) == "(no error)";
    const std::string error = error_of([&] { actual = session.run(feed); });
    if (fits != (error == "(no error)")) return ::testing::AssertionFailure() << error << " at " << shape_text(shape);
    if (auto result = are_close(expected, actual, tolerance); !result) return result << " at " << shape_text(shape);
    served += fits;
    if (fits) runs.emplace_back(feed, expected);
  }
  const auto repeat_from = [&](std::size_t start) {
    Session context = session.new_context();
    for (std::size_t turn = 0; turn < runs.size(); ++turn) {
      const auto& [feed, expected] = runs[(start + turn) % runs.size()];
      if (auto result = are_close(expected, context.run(feed), tolerance); !result) return result << " in a context";
    }
    return ::testing::AssertionSuccess();
  };
  auto other = std::async(std::launch::async, repeat_from, 3);
  const auto own = repeat_from(1);
  return own ? other.get() : own;
}

::testing::AssertionResult quantizes_faithfully(const Model& model, const EngineOptions& options) {
  constexpr double kQuantizationNoise = 0.06;
  const ScratchFolder folder;
  save_model(model, folder / "float.onnx");
  save_npz(random_feed(model.graph, 48, /*seed=*/2), folder / "samples.npz");
  const QuantizeResult result = quantize(folder / "float.onnx", folder / "int8.onnx",
                                         {.data = {.path = folder / "samples.npz"}, .engine = options});
  const std::string complaint = checker_complaint(folder / "int8.onnx");
  if (!complaint.empty()) return ::testing::AssertionFailure() << complaint;
  if (!result.passed && result.int8_layers > 0) return ::testing::AssertionFailure() << result.warnings.at(0);

  const TensorMap feed = random_feed(model.graph, 4);
  const TensorMap outputs = run_in_stock_runtime(std::string(map_file(folder / "int8.onnx", "model").text()), feed);
  auto accurate = are_close(run_in_stock_runtime(serialize_model(model), feed), outputs, kQuantizationNoise);
  if (!accurate) return accurate << " against the float model";
  return are_close(outputs, Session(load_model(folder / "int8.onnx"), options).run(feed), kRoundingNoise)
         << " in the engine";
}

::testing::AssertionResult runs_in_stock_runtime(const Model& model, const std::string& target) {
  const ScratchFolder folder;
  save_model(model, folder / "float.onnx");
  save_npz(random_feed(model.graph, 16, /*seed=*/2), folder / "samples.npz");
  QuantizeOptions options{.data = {.path = folder / "samples.npz"}, .engine = {.device = "cpu", .threads = 1}};
  options.target = target;
  options.effort = Effort::Fast;
  options.report = false;
  quantize(folder / "float.onnx", folder / "int8.onnx", options);
  const Model written = load_model(folder / "int8.onnx");
  const TensorMap feed = random_feed(model.graph, 4);
  const TensorMap outputs = OrtSession(written, {.threads = 1, .stock = true}).run(feed);
  // The others have 8-bit signed weights, which are not meant for CPUs without VNNI.
  if (target != "octile" && target != "openvino" && !target.starts_with("ort")) return ::testing::AssertionSuccess();
  return are_close(OrtSession(written, {.threads = 1, .optimize = false}).run(feed), outputs, 3 * kRoundingNoise)
         << " for " << target;
}

TEST(RandomGraphs, EveryTargetsFileRunsInOnnxRuntimeWithItsDefaults) {
  const std::vector<std::string> others{"ort:qlinear", "openvino",  "tensorrt", "tensorrt:10", "tensorrt:8.6",
                                        "trt",         "snpe",      "rv",       "atlas",       "ti",
                                        "stpu",        "magicmind", "imx",      "qnn",         "rknn"};
  std::size_t turn = 0;
  for_each_graph(45, Numbers::Float, [&](const Model& model) {
    for (const std::string& target : {std::string("octile"), std::string("ort"), others[turn++ % others.size()]}) {
      if (auto result = runs_in_stock_runtime(model, target); !result) return result;
    }
    return ::testing::AssertionSuccess();
  });
}

TEST(RandomGraphs, SimplifyKeepsTheResults) {
  for_each_graph(100, Numbers::Float, [](const Model& model) { return simplifies_faithfully(model, kFloatNoise); });
  for_each_graph(50, Numbers::Quantized,
                 [](const Model& model) { return simplifies_faithfully(model, kRoundingNoise); });
}

class Networks : public OnEachDevice {};

TEST_P(Networks, RunInFloat) {
  int graphs = 0;
  int native = 0;
  for_each_graph(60, Numbers::Float, [&](const Model& model) {
    // Given the choice, the engine may hand a whole float model to ONNX Runtime, which would test nothing.
    const bool has_kernels =
        error_of([&] { Session(model, options(false)).run(random_feed(model.graph, 3)); }) == "(no error)";
    ++graphs;
    native += has_kernels;
    return runs_faithfully(model, options(!has_kernels), kFloatNoise);
  });
  EXPECT_GE(native, graphs / 2);
}

TEST_P(Networks, RunAsOtherToolsQuantizeThem) {
  for_each_graph(60, Numbers::Quantized, [](const Model& model) {
    EngineOptions exact = options();
    exact.float_precision = FloatPrecision::Fp32;
    const auto result = runs_faithfully(model, exact, kRoundingNoise);
    // On its defaults a GPU multiplies float layers in FP16, which takes more values across a boundary.
    return result && GetParam() != "cpu" ? runs_faithfully(model, options(), 5 * kRoundingNoise) : result;
  });
}

TEST_P(Networks, FollowChangingShapes) {
  int served = 0;
  for_each_graph(80, Numbers::Quantized, [&](const Model& model) {
    EngineOptions exact = options();
    exact.float_precision = FloatPrecision::Fp32;
    return follows_shapes(model, exact, kRoundingNoise, served);
  });
  EXPECT_GT(served, 200);
}

TEST_P(Networks, QuantizeAndRun) {
  for_each_graph(15, Numbers::Float, [](const Model& model) { return quantizes_faithfully(model, options()); });
}

INSTANTIATE_TEST_SUITE_P(RandomGraphs, Networks, all_devices(), device_name);

}  // namespace
}  // namespace octile::testing
