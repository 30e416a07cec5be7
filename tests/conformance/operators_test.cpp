// ONNX's own test data: whatever ONNX Runtime passes, Octile must pass.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <set>

#include "conformance/on_each_device.h"
#include "core/files.h"
#include "core/tensors.h"
#include "engine/ort/containers.h"
#include "engine/ort/ort_session.h"
#include "engine/session.h"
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
    "Unsqueeze"};

/// Parts of the names of cases with forms of those operators that it says fall back.
const std::vector<std::string> kFormsThatFallBack{
    "3D", "3d", "antialias", "cubic", "half_pixel_symmetric", "int8_float16", "matmul_1d", "matmul_4d",
    "matmul_bcast", "negative_pad", "not_larger", "not_smaller", "pow_types", "quantizelinear_axis", "tf_crop",
    "training_mode"};
// clang-format on

struct Case {
  std::string name;
  Model model;
  TensorMap feed;
  TensorMap expected;
};

fs::path test_data_folder() {
  const char* chosen = std::getenv("OCTILE_ONNX_TEST_DATA");
  return chosen ? chosen : "/usr/share/libonnx-testdata/data";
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

/// Adds the case in `folder` if ONNX Runtime passes it. One with sequences or optionals only has to load there.
void add_case(const fs::path& folder, std::vector<Case>& cases) {
  const std::string bytes(map_file(folder / "model.onnx", "model").text());
  Case test{.name = folder.filename().string()};
  if (!stock_runtime_loads(bytes)) return;
  const std::string refusal = error_of([&] { test.model = load_model(folder / "model.onnx"); });
  ASSERT_EQ(refusal, "(no error)");
  const Graph& graph = test.model.graph;
  test.feed = read_tensors(folder, "input_", graph, graph.inputs);
  test.expected = read_tensors(folder, "output_", graph, graph.outputs);
  if (!has_only_tensors(test) || passes(test, [&] { return run_in_stock_runtime(bytes, test.feed); })) {
    cases.push_back(std::move(test));
  }
}

std::vector<Case> read_cases() {
  std::set<fs::path> folders;
  for (const auto& entry : fs::recursive_directory_iterator(test_data_folder())) {
    if (entry.path().filename() == "model.onnx") folders.insert(entry.path().parent_path());
  }
  std::vector<Case> cases;
  for (const fs::path& folder : folders) add_case(folder, cases);
  std::cout << cases.size() << " of " << folders.size() << " cases are run\n";
  EXPECT_GT(cases.size(), folders.size() / 2);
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

constexpr const char* kAbsent = "ONNX's test data is absent: install libonnx-testdata, or set OCTILE_ONNX_TEST_DATA";

TEST(OnnxTestData, SurvivesUpgradingShapeInferenceAndFolding) {
  if (!fs::exists(test_data_folder())) GTEST_SKIP() << kAbsent;
  for (const Case& original : read_cases()) {
    if (!has_only_tensors(original)) continue;
    SCOPED_TRACE(original.name);
    Model partial = with_constants_after(original, 1).model;
    specialize(partial, shapes_of(original.feed), evaluate_constants);
    for (const TensorSpec& output : partial.graph.outputs) {
      EXPECT_TRUE(!is_static(output) || output.shape == original.expected.at(output.name).shape()) << output.name;
    }
    Case constant = with_constants_after(original, 0);
    EXPECT_TRUE(passes(constant, [&] {
      upgrade_opset(constant.model, 19);  // The newest that the quantizer asks for.
      simplify(constant.model, evaluate_constants);
      return evaluate_constants(constant.model);
    }));
  }
}

class Operators : public OnEachDevice {};

TEST_P(Operators, PassWhereOnnxRuntimeDoesAndNativeOnesWithoutIt) {
  if (!fs::exists(test_data_folder())) GTEST_SKIP() << kAbsent;
  int native = 0;
  for (const Case& given : read_cases()) {
    SCOPED_TRACE(given.name);
    EXPECT_TRUE(passes(given, [&] { return Session(given.model, options()).run(given.feed); }));
    if (!has_only_tensors(given)) continue;
    const Case fixed = with_constants_after(given, 1);
    const bool claimed = is_claimed_native(fixed);
    if (!claimed && given.feed.size() <= 1) continue;
    EXPECT_TRUE(passes(fixed, [&] { return Session(fixed.model, options(!claimed)).run(fixed.feed); }))
        << "with constants";
    native += claimed;
  }
  std::cout << native << " of them with the fallback off\n";
}

INSTANTIATE_TEST_SUITE_P(OnnxTestData, Operators, all_devices(), device_name);

}  // namespace
}  // namespace octile::testing
