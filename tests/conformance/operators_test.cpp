// ONNX's own test data: whatever ONNX Runtime passes, Octile must pass, and the rest it must pass or refuse.

#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <regex>
#include <set>

#include "conformance/on_each_device.h"
#include "core/error.h"
#include "core/files.h"
#include "core/tensors.h"
#include "engine/ort/containers.h"
#include "engine/ort/ort_session.h"
#include "engine/session.h"
#include "graph/edit.h"
#include "graph/onnx_io.h"
#include "graph/simplify.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

namespace fs = std::filesystem;

// clang-format off
/// The operators that docs/engine.md lists as having kernels.
const std::set<std::string> kNativeOperators{
    "Abs", "Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "Conv", "ConvTranspose", "DepthToSpace",
    "DequantizeLinear", "Div", "Erf", "Exp", "Expand", "Flatten", "Gather", "Gelu", "Gemm", "GlobalAveragePool",
    "GlobalMaxPool", "HardSigmoid", "HardSwish", "Identity", "InstanceNormalization", "LeakyRelu", "Log", "LogSoftmax",
    "MatMul", "Max", "MaxPool", "Min", "Mul", "Neg", "PRelu", "Pad", "Pow", "QLinearConv", "QLinearMatMul",
    "QuantizeLinear", "Reciprocal", "ReduceMax", "ReduceMean", "ReduceSum", "Relu", "Reshape", "Resize", "Sigmoid",
    "Slice", "Softmax", "Softplus", "SpaceToDepth", "Split", "Sqrt", "Squeeze", "Sub", "Sum", "Tanh", "Transpose",
    "Unsqueeze", "ReduceMin", "Celu", "Elu", "Selu", "Mish", "Softsign", "LpNormalization", "ReduceL1", "ReduceL2",
    "ReduceSumSquare", "Round", "GridSample"};

/// Parts of the names of cases with forms of those operators that it says fall back.
const std::vector<std::string> kFormsThatFallBack{
    "antialias", "cubic", "half_pixel_symmetric", "int8_float16", "matmul_1d", "matmul_4d",
    "matmul_bcast", "negative_pad", "not_larger", "not_smaller", "pow_types", "quantizelinear_axis", "tf_crop",
    "training_mode", "volumetric"};
// clang-format on

constexpr auto kFloat8E5M2 = static_cast<DataType>(19);

struct Case {
  std::string name;
  Model model;
  TensorMap feed;
  TensorMap expected;
  bool must_pass = false;  ///< Or else it may be refused.
};

/// Today's cases, which `make test` writes, and Debian's, which have the old opsets. Only those that are there.
std::vector<fs::path> test_data_folders() {
  const char* chosen = std::getenv("OCTILE_ONNX_TEST_DATA");
  std::vector<fs::path> folders{OCTILE_NODE_CASES, "/usr/share/libonnx-testdata/data"};
  if (chosen) folders = {chosen};
  std::erase_if(folders, [](const fs::path& folder) { return !fs::exists(folder); });
  return folders;
}

/// ONNX's tolerance has no room for the rounding of a 16-bit type, nor for that of sums which cancel. A masked score
/// may be the lowest float in place of minus infinity, and NaN has several forms.
::testing::AssertionResult differs_by_rounding(const TensorMap& expected, const TensorMap& actual) {
  if (expected.size() != actual.size()) return ::testing::AssertionFailure() << "the numbers of outputs differ";
  for (auto [name, wanted] : expected) {
    Tensor got = actual.at(name);
    const DataType type = wanted.type();
    double peak = 1;
    for (Tensor* tensor : {&wanted, &got}) {
      if (tensor->type() != kFloat8E5M2) continue;
      *tensor = tensor->clone();
      for (std::uint8_t& bits : std::span(static_cast<std::uint8_t*>(tensor->data()), tensor->size()))
        bits = bits % 128 > 0x7C ? 0x7F : bits;
    }
    if (is_float(type) && got.type() == type) {
      wanted = cast(wanted, DataType::Float64);
      got = cast(got, DataType::Float64).clone();
      for (double& value : got.values<double>()) value = value == -FLT_MAX ? -HUGE_VAL : value;
      for (const double value : wanted.values<double>())
        peak = std::isfinite(value) ? std::max(peak, std::abs(value)) : peak;
    }
    const double relative = type == DataType::BFloat16 ? 0x1p-6 : type == DataType::Float16 ? 0x1p-9 : 1e-3;
    if (auto result = outputs_match({{name, wanted}}, {{name, got}}, 1e-6 * peak, relative); !result) return result;
  }
  return ::testing::AssertionSuccess();
}

enum class Outcome : std::uint8_t { Exact, Rounded, Refused, Wrong };

/// Fails the test unless the case passes, or may be and is refused.
Outcome judge(const Case& test, const std::function<TensorMap()>& run) {
  TensorMap outputs;
  try {
    outputs = run();
  } catch (const Error& refusal) {
    EXPECT_TRUE(!test.must_pass && refusal.kind() == Error::Kind::BadInput) << refusal.what();
    return Outcome::Refused;
  }
  const auto exact = outputs_match(test.expected, outputs, 1e-7, 1e-3);
  if (exact) return Outcome::Exact;
  // ONNX Runtime passes in FP16 only since it keeps the results within one run in FP32.
  const auto is_half = [](const auto& entry) { return entry.second.type() == DataType::Float16; };
  const auto close = test.must_pass && std::ranges::none_of(test.expected, is_half)
                         ? exact
                         : differs_by_rounding(test.expected, outputs);
  EXPECT_TRUE(close);
  return close ? Outcome::Rounded : Outcome::Wrong;
}

/// ONNX's own tolerance.
::testing::AssertionResult passes(const Case& test, const std::function<TensorMap()>& run) {
  try {
    return outputs_match(test.expected, run(), 1e-7, 1e-3);
  } catch (const std::exception& failure) {
    return ::testing::AssertionFailure() << failure.what();
  }
}

TensorMap read_tensors(const fs::path& folder, const std::string& prefix, const Graph& graph,
                       const std::vector<TensorSpec>& specs) {
  TensorMap tensors;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    read_value_file(folder / "test_data_set_0" / (prefix + std::to_string(i) + ".pb"), graph, specs[i].name, tensors);
  }
  return tensors;
}

bool has_only_tensors(const Case& test) {
  const Graph& graph = test.model.graph;
  return std::ranges::none_of(graph.inputs, is_container) && std::ranges::none_of(graph.outputs, is_container);
}

/// It draws random numbers, or casts floats to integers that cannot hold them, which ONNX leaves undefined.
bool has_no_one_result(const Case& test) {
  bool found = (contains(test.name, "training_dropout") && !contains(test.name, "zero_ratio")) ||
               std::regex_search(test.name, std::regex("_FLOAT(16)?_to_U?INT[24]"));
  for_each_node(test.model.graph, [&](const Node& node) { found = found || (is_random(node) && !node.is("Dropout")); });
  return found;
}

struct Cases {
  std::vector<Case> readable;
  int unreadable = 0;
  int unjudged = 0;
};

/// A case must pass if it does in ONNX Runtime. One with sequences or optionals only has to load there.
void add_case(const fs::path& folder, Cases& cases) {
  const std::string bytes(map_file(folder / "model.onnx", "model").text());
  Case test{.name = folder.filename().string(), .must_pass = stock_runtime_loads(bytes)};
  try {
    test.model = load_model(folder / "model.onnx");
    const Graph& graph = test.model.graph;
    test.feed = read_tensors(folder, "input_", graph, graph.inputs);
    test.expected = read_tensors(folder, "output_", graph, graph.outputs);
  } catch (const Error& refusal) {
    // What is newer than the ONNX library is read as far as older opsets can say the same.
    EXPECT_TRUE(!test.must_pass || contains(refusal.what(), "does not have yet") ||
                contains(refusal.what(), "_window_size', which Octile does not know"))
        << test.name << ": " << refusal.what();
    ++cases.unreadable;
    return;
  }
  if (has_only_tensors(test))
    test.must_pass = test.must_pass && passes(test, [&] { return run_in_stock_runtime(bytes, test.feed); });
  // Debian's data has results that ONNX has since corrected, and Octile is held to today's.
  const bool is_outdated = !folder.string().starts_with(OCTILE_NODE_CASES) && fs::exists(OCTILE_NODE_CASES);
  if (!test.must_pass && (has_no_one_result(test) || is_outdated)) {
    ++cases.unjudged;
  } else {
    cases.readable.push_back(std::move(test));
  }
}

Cases read_cases(const fs::path& root) {
  std::set<fs::path> folders;
  for (const auto& entry : fs::recursive_directory_iterator(root)) {
    if (entry.path().filename() == "model.onnx") folders.insert(entry.path().parent_path());
  }
  Cases cases;
  for (const fs::path& folder : folders) add_case(folder, cases);
  EXPECT_GT(std::ranges::count_if(cases.readable, &Case::must_pass), std::ssize(folders) / 2);
  return cases;
}

/// The data feeds weights, axes and shapes as inputs. In real models they are constants, and kernels need them so.
Case with_constants_after(Case test, std::size_t kept_inputs) {
  for (std::vector<TensorSpec>& inputs = test.model.graph.inputs; inputs.size() > kept_inputs; inputs.pop_back()) {
    test.model.graph.constants.insert(test.feed.extract(inputs.back().name));
  }
  return test;
}

bool is_claimed_native(const Case& test) {
  const auto is_native = [](const Node& node) { return kNativeOperators.contains(node.op); };
  const auto has_kernel_type = [&](const auto& entry) {
    const bool quantized = contains(test.name, "linear") && is_8bit(entry.second.type());
    return (entry.second.type() == DataType::Float32 || quantized) && entry.second.size() > 0;
  };
  return std::ranges::all_of(test.model.graph.nodes, is_native) && std::ranges::all_of(test.feed, has_kernel_type) &&
         std::ranges::all_of(test.expected, has_kernel_type) &&
         std::ranges::none_of(kFormsThatFallBack, [&](const std::string& part) { return contains(test.name, part); });
}

constexpr const char* kAbsent = "ONNX's test data is absent: run make test, or set OCTILE_ONNX_TEST_DATA";

void expect_to_survive_passes(const Case& original) {
  if (original.must_pass) {
    Model partial = with_constants_after(original, 1).model;
    specialize(partial, shapes_of(original.feed), evaluate_constants);
    for (const TensorSpec& output : partial.graph.outputs) {
      EXPECT_TRUE(!is_static(output) || output.shape == original.expected.at(output.name).shape()) << output.name;
    }
  }
  Case constant = with_constants_after(original, 0);
  judge(constant, [&] {
    upgrade_opset(constant.model, 19);  // The newest that the quantizer asks for.
    simplify(constant.model, evaluate_constants);
    return evaluate_constants(constant.model);
  });
}

TEST(OnnxTestData, SurvivesUpgradingShapeInferenceAndFolding) {
  if (test_data_folders().empty()) GTEST_SKIP() << kAbsent;
  for (const fs::path& folder : test_data_folders()) {
    for (const Case& test : read_cases(folder).readable) {
      SCOPED_TRACE(test.name);
      if (has_only_tensors(test)) expect_to_survive_passes(test);
    }
  }
}

class Operators : public OnEachDevice {
 protected:
  /// Returns whether it ran on the engine's own kernels alone.
  static bool expect_right_with_constants(const Case& given) {
    SCOPED_TRACE("with constants");
    const Case fixed = with_constants_after(given, 1);
    const bool claimed = given.must_pass && is_claimed_native(fixed);
    if (!claimed && given.feed.size() > 1)
      judge(fixed, [&] { return Session(fixed.model, options()).run(fixed.feed); });
    Case native = fixed;
    native.must_pass = claimed;
    return judge(native, [&] { return Session(fixed.model, options(false)).run(fixed.feed); }) != Outcome::Refused;
  }
};

TEST_P(Operators, PassOrAreRefusedAndNativeOnesPassWithoutOnnxRuntime) {
  if (test_data_folders().empty()) GTEST_SKIP() << kAbsent;
  for (const fs::path& folder : test_data_folders()) {
    const Cases cases = read_cases(folder);
    std::map<Outcome, int> counts{{Outcome::Refused, cases.unreadable}};
    int native = 0;
    for (const Case& given : cases.readable) {
      SCOPED_TRACE(given.name);
      ++counts[judge(given, [&] { return Session(given.model, options()).run(given.feed); })];
      native += has_only_tensors(given) && expect_right_with_constants(given);
    }
    std::cout << folder << ": " << counts[Outcome::Exact] << " pass, " << counts[Outcome::Rounded]
              << " differ by rounding, " << counts[Outcome::Refused] << " are refused, " << counts[Outcome::Wrong]
              << " are wrong, " << cases.unjudged << " are not judged; " << native << " run with the fallback off\n";
  }
}

INSTANTIATE_TEST_SUITE_P(OnnxTestData, Operators, all_devices(), device_name);

}  // namespace
}  // namespace octile::testing
