#include "targets/lint.h"

#include <gtest/gtest.h>

#include <functional>
#include <map>

#include "core/tensors.h"
#include "core/text.h"
#include "data/numpy.h"
#include "graph/onnx_io.h"
#include "pipeline/commands/lint.h"
#include "support.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"
#include "targets/repair.h"

namespace octile::testing {
namespace {

/// "rule node, rule node".
std::string findings_in(const Model& model, const std::string& target) {
  std::vector<std::string> parts;
  for (const Finding& finding : lint_model(model, find_target(target)))
    parts.push_back(finding.rule + " " + finding.node);
  return joined(parts);
}

Repair repaired(const Model& model, const std::string& target, float input_size = 1) {
  const Unquantized original = unquantize(model);
  return repair(original, find_target(target), observe(original.model, samples_for(model, input_size)));
}

/// What training frameworks export: pairs on the inputs of layers with weights, and nowhere else.
Model quantized_at_layers_only() {
  Target target = find_target("tensorrt:8.6");
  std::erase_if(target.operators, [](const auto& entry) { return entry.second.role != OperatorRule::Role::Weighted; });
  return quantize_for(target, residual_network());
}

/// The values of each layer's weights and the scale of its data, by layer.
std::map<std::string, std::vector<float>> trained_values(const Model& model) {
  const Unquantized parts = unquantize(model);
  std::map<std::string, std::vector<float>> values;
  for (const Node& conv : nodes_of(parts.model, "Conv")) {
    values[conv.name] = to_floats(parts.model.graph.constants.at(conv.inputs[1]));
    values[conv.name].push_back(parts.operand(conv, 0)->scales[0]);
  }
  return values;
}

/// Rich in what placement has opinions on: SiLU, squeeze-excite, Resize, Concat, a depthwise layer and a decode tail.
Model detector() {
  ModelBuilder b;
  const auto silu = [&](const std::string& x) { return b.add("Mul", {x, b.add("Sigmoid", {x})}); };
  const std::string fine = silu(b.conv(b.input("x", {1, 3, 8, 8}), {16, 3, 3, 3}, padded()));
  std::string x = b.add("MaxPool", {fine}, {{"kernel_shape", Ints{2, 2}}, {"strides", Ints{2, 2}}});
  x = b.add("Add", {x, silu(b.conv(x, {16, 16, 1, 1}))});
  x = b.add("Clip", {b.conv(x, {16, 1, 3, 3}, padded(16)), b.scalar(0), b.scalar(6)});
  x = b.add("Mul", {x, b.add("Sigmoid", {b.conv(b.add("GlobalAveragePool", {x}), {16, 16, 1, 1})})});
  x = b.add("Resize", {x, "", b.constant(Tensor::from<float>({4}, {1, 1, 2, 2}))});
  x = b.conv(b.add("Concat", {x, fine}, {{"axis", std::int64_t{1}}}), {16, 32, 1, 1});
  return b.finish(
      {b.add("Concat", {b.add("Mul", {x, b.scalar(640)}), b.add("Sigmoid", {x})}, {{"axis", std::int64_t{1}}})});
}

TEST(Lint, TheQuantizersOwnOutputIsClean) {
  for (const char* target : {"octile", "tensorrt", "tensorrt:8.6", "ort", "ort:vnni", "ort:qlinear", "openvino"}) {
    EXPECT_EQ(findings_in(quantize_for(find_target(target), residual_network()), target), "") << target;
    EXPECT_EQ(findings_in(quantize_for(find_target(target), detector()), target), "") << target;
  }
}

TEST(Lint, OperatorsAndOpsetsOutsideTensorRtsListAreErrors) {
  const Model good = quantize_for(find_target("tensorrt"), residual_network());
  const auto with_last_node = [&](const std::string& domain, const std::string& op) {
    Model model = good;
    Node& last = model.graph.nodes.back();
    last = {"last", op, domain, last.inputs, last.outputs};
    model.opsets.emplace(domain, 1);
    return findings_in(model, "tensorrt");
  };
  EXPECT_EQ(with_last_node("com.microsoft", "BiasGelu"), "operator last");
  EXPECT_EQ(with_last_node("", "Det"), "operator last");
  EXPECT_EQ(with_last_node("", "EfficientNMS_TRT"), "");

  Model other = good;
  other.opsets[""] = 26;
  Node& conv = *std::ranges::find(other.graph.nodes, "Conv", &Node::op);
  conv.inputs[2] = "";
  EXPECT_EQ(findings_in(other, "tensorrt"), "empty-input " + conv.name + ", opset ");
  EXPECT_EQ(findings_in(repaired(other, "tensorrt").model, "tensorrt"), "");
}

TEST(Lint, NamesEachResidualAdditionAndThePooling) {
  EXPECT_EQ(findings_in(quantized_at_layers_only(), "tensorrt:10"),
            "float-residual Add6, float-residual Add12, float-island GlobalAveragePool14");
  EXPECT_TRUE(findings_in(quantized_at_layers_only(), "tensorrt:11").starts_with("fp32-remainder"));
}

TEST(Lint, FindsWhatOnnxRuntimeCannotFuse) {
  const std::string findings = findings_in(quantize_for(find_target("tensorrt:8.6"), residual_network()), "ort");
  for (const char* expected : {"float-bias Conv0", "saturation Conv0", "float-result Relu1", "float-result Conv5"}) {
    EXPECT_TRUE(contains(findings, expected)) << findings;
  }
}

TEST(Lint, FindsEachFaultOfASingleLayer) {
  struct Case {
    std::string target;
    std::string rule;
    std::function<std::string(ModelBuilder&, const std::string&)> build;
  };
  const auto layer = [](ModelBuilder& b, const std::string& x, std::int64_t axis = 0) {
    return b.add("Conv", {x, b.quantized_weights({16, 16, 1, 1}, axis)});
  };
  const auto pair = [](ModelBuilder& b, const std::string& x) { return b.quantize_dequantize(x, 0.1F); };
  const auto pair_with = [](ModelBuilder& b, std::vector<std::string> inputs) {
    inputs[0] = b.add("QuantizeLinear", inputs);
    return b.add("DequantizeLinear", inputs);
  };
  using Text = const std::string&;
  const std::vector<Case> cases{
      {"tensorrt:10", "quantized-type",
       [&](ModelBuilder& b, Text x) { return layer(b, b.quantize_dequantize(x, 0.1F, DataType::UInt8)); }},
      {"tensorrt:10", "quantized-type",
       [&](ModelBuilder& b, Text x) { return layer(b, pair_with(b, {x, b.scalar(0.1F)})); }},
      {"tensorrt:10", "zero-point",
       [&](ModelBuilder& b, Text x) { return layer(b, b.quantize_dequantize(x, 0.1F, DataType::Int8, 3)); }},
      {"tensorrt:10", "scale", [&](ModelBuilder& b, Text x) { return layer(b, b.quantize_dequantize(x, 0)); }},
      {"tensorrt:10", "per-channel-activation",
       [&](ModelBuilder& b, Text x) {
         return layer(b, pair_with(b, {x, b.random_constant({16}, 0.1F, 1), b.constant(Tensor(DataType::Int8, {16}))}));
       }},
      {"tensorrt:10", "weight-axis", [&](ModelBuilder& b, Text x) { return layer(b, pair(b, x), 1); }},
      {"tensorrt:8.6", "integer-weights", [&](ModelBuilder& b, Text x) { return layer(b, pair(b, x)); }},
      {"octile", "float-data", [&](ModelBuilder& b, Text x) { return layer(b, x); }},
      {"octile", "needless-pair",
       [&](ModelBuilder& b, Text x) { return b.add("Relu", {pair(b, layer(b, pair(b, x)))}); }},
      {"octile", "several-grids",
       [&](ModelBuilder& b, Text x) {
         return b.add("Add", {layer(b, pair(b, x)), layer(b, b.quantize_dequantize(x, 0.2F))});
       }},
      {"octile", "requantization",
       [&](ModelBuilder& b, Text x) {
         const std::string pooled = b.add("MaxPool", {pair(b, layer(b, pair(b, x)))}, {{"kernel_shape", Ints{2, 2}}});
         return layer(b, b.quantize_dequantize(pooled, 0.2F));
       }},
      {"ort:vnni", "unsuited-layer",
       [&](ModelBuilder& b, Text x) {
         return b.add("ConvTranspose", {pair(b, layer(b, pair(b, x))), b.quantized_weights({16, 16, 1, 1}, 1)});
       }},
  };
  for (const Case& fault : cases) {
    ModelBuilder b;
    const Model model = b.finish({fault.build(b, b.input("x", {1, 16, 4, 4}))});
    EXPECT_TRUE(contains(findings_in(model, fault.target), fault.rule + " "))
        << fault.rule << ": " << findings_in(model, fault.target);
    EXPECT_EQ(findings_in(repaired(model, fault.target).model, fault.target), "") << fault.rule;
  }
}

TEST(Lint, TensorRTRejectsIntegerOperatorsAndBiases) {
  EXPECT_TRUE(contains(findings_in(quantize_for(find_target("ort:qlinear"), detector()), "tensorrt"),
                       "integer-operator Conv0"));
  EXPECT_TRUE(contains(findings_in(quantize_for(find_target("ort"), detector()), "tensorrt"), "integer-bias"));
}

TEST(Repair, AddsTheMissingPairsAndKeepsWhatWasTrained) {
  const Model model = quantized_at_layers_only();
  EXPECT_EQ(tensors_without_grid(unquantize(model), find_target("tensorrt:8.6")),
            (std::vector<std::string>{"Conv11_out0", "Relu13_out0"}));
  const Repair result = repaired(model, "tensorrt:8.6");
  EXPECT_EQ(findings_in(result.model, "tensorrt:8.6"), "");
  EXPECT_EQ(trained_values(result.model), trained_values(model));
  EXPECT_EQ(result.grids.calibrated, 2);
  EXPECT_EQ(result.grids.converted, 0);
  EXPECT_GT(sqnr_between(model, result.model), 30);
}

TEST(Repair, TurnsOnnxRuntimesFormIntoTensorRTsWithoutData) {
  const Model model = quantize_for(find_target("ort:vnni"), residual_network());
  ASSERT_TRUE(nodes_of(model, "Relu").empty());
  const Unquantized original = unquantize(model);
  EXPECT_TRUE(tensors_without_grid(original, find_target("tensorrt")).empty());
  const Model result = repair(original, find_target("tensorrt"), {}).model;
  EXPECT_EQ(findings_in(result, "tensorrt"), "");
  EXPECT_EQ(nodes_of(result, "Relu").size(), 5);
  EXPECT_GT(sqnr_between(residual_network(), result), 25);
}

TEST(Repair, BringsBackARelu6ThatSaturationStoodFor) {
  ModelBuilder b;
  const std::string x = b.quantize_dequantize(b.input("x", {1, 16, 4, 4}), 0.1F);
  const std::string y = b.add("Conv", {x, b.quantized_weights({16, 16, 1, 1})});
  const Model model = b.finish({b.quantize_dequantize(y, 6.0F / 255, DataType::Int8, -128)});
  const Model result = repaired(model, "tensorrt", 12).model;
  EXPECT_EQ(nodes_of(result, "Clip").size(), 1);
  EXPECT_GT(sqnr_between(model, result, 12), 45);
}

TEST(Repair, MovesAModelBetweenAnyTwoTargets) {
  const Model model = detector();
  for (const char* from : {"octile", "tensorrt", "ort", "ort:qlinear"}) {
    const Model quantized = quantize_for(find_target(from), model);
    for (const char* to : {"octile", "tensorrt", "ort:vnni", "openvino:vnni"}) {
      const Model result = repaired(quantized, to).model;
      EXPECT_EQ(findings_in(result, to), "") << from << " to " << to;
      EXPECT_GT(sqnr_between(model, result), 22) << from << " to " << to;
    }
  }
}

TEST(LintJob, AsksForSamplesOnlyWhenGridsAreMissingAndReportsTheDistance) {
  const ScratchFolder folder;
  save_model(quantized_at_layers_only(), folder / "q.onnx");
  save_npz({{"x", random_tensor(DataType::Float32, {16, 3, 8, 8}, 1)}}, folder / "samples.npz");
  LintOptions options{.target = "tensorrt", .output = folder / "fixed.onnx", .engine = {.device = "cpu"}};
  EXPECT_TRUE(contains(error_of([&] { lint(folder / "q.onnx", options); }), "no grid for 2 tensors"));
  EXPECT_FALSE(std::filesystem::exists(options.output));

  options.data.path = folder / "samples.npz";
  const LintResult result = lint(folder / "q.onnx", options);
  EXPECT_EQ(result.findings.size(), 4);
  ASSERT_TRUE(result.fix && result.fix->distance);
  EXPECT_TRUE(result.fix->findings.empty());
  EXPECT_GT(result.fix->distance->outputs.at(0).sqnr_db, 30);
  EXPECT_EQ(checker_complaint(options.output), "");

  options.output = folder / "q.onnx";
  EXPECT_NE(error_of([&] { lint(folder / "q.onnx", options); }), "(no error)");
}

TEST(LintJob, OnlyErrorsMakeAModelUnacceptable) {
  const ScratchFolder folder;
  save_model(quantize_for(find_target("octile"), residual_network()), folder / "q.onnx");
  save_model(residual_network(), folder / "float.onnx");
  EXPECT_FALSE(lint(folder / "q.onnx", {.target = "tensorrt"}).accepted());
  EXPECT_TRUE(lint(folder / "q.onnx", {.target = "tensorrt", .output = folder / "fixed.onnx"}).accepted());
  const LintResult warned = lint(folder / "q.onnx", {.target = "ort"});
  EXPECT_TRUE(warned.accepted() && !warned.findings.empty());
  EXPECT_EQ(lint(folder / "float.onnx", {}).findings.at(0).rule, "not-quantized");
}

}  // namespace
}  // namespace octile::testing
