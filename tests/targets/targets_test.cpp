// What each target writes. TensorRT itself is not run: its rules are asserted on the graph, and the values checked in
// ONNX Runtime.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "core/tensors.h"
#include "graph/onnx_io.h"
#include "support.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"
#include "targets/half.h"
#include "targets/integer_groups.h"

namespace octile::testing {
namespace {

constexpr const char* kDequantize = "DequantizeLinear";

using testing::quantize_for;
Model quantize_for(const std::string& target, const Model& model, float input_size = 1) {
  return quantize_for(find_target(target), model, input_size);
}

/// One letter for each node of this type: Q if its weights are quantized, else F.
std::string precisions(const Model& model, const std::string& op) {
  std::string letters;
  for (const Node& node : nodes_of(model, op)) letters += source_of(model, node, 1) == kDequantize ? 'Q' : 'F';
  return letters;
}

float largest_int8_constant(const Model& model) {
  float largest = 0;
  for (const auto& [name, constant] : model.graph.constants) {
    if (constant.type() != DataType::Int8) continue;
    for (const float value : to_floats(constant)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

TEST(Targets, EveryVariantKeepsTheOutputsAndTheDynamicBatch) {
  const ScratchFolder folder;
  const Model model = residual_network();
  for (const char* name : {"octile", "tensorrt", "tensorrt:10", "tensorrt:8.6", "ort", "ort:vnni", "ort:qlinear",
                           "ort:qlinear,vnni", "openvino", "openvino:vnni"}) {
    const Model quantized = quantize_for(name, model);
    save_model(quantized, folder / "q.onnx");
    EXPECT_EQ(checker_complaint(folder / "q.onnx"), "") << name;
    EXPECT_GT(sqnr_between(model, quantized), 25) << name;
    EXPECT_EQ(quantized.graph.inputs[0].shape[0], -1) << name;
    EXPECT_EQ(type_of(quantized, model.graph.outputs[0].name), DataType::Float32) << name;
  }
}

TEST(Targets, UnknownNamesAndVariantsListTheChoices) {
  EXPECT_TRUE(contains(error_of([] { find_target("tflite"); }), "octile, tensorrt, ort, openvino"));
  EXPECT_TRUE(contains(error_of([] { find_target("tensorrt:9"); }), "tensorrt:8.6"));
  EXPECT_TRUE(contains(error_of([] { find_target("tensorrt:10,11"); }), "several versions"));
  EXPECT_TRUE(contains(error_of([] { find_target("openvino:qlinear"); }), "openvino:vnni"));
}

TEST(TensorRT, GridsAreSignedAndSymmetricAndBiasesFloat) {
  for (const char* name : {"tensorrt:8.6", "tensorrt:11"}) {
    const Model quantized = quantize_for(name, residual_network());
    EXPECT_EQ(precisions(quantized, "Conv") + precisions(quantized, "Gemm"), "QQQQQQQ");
    for (const Node& node : nodes_of(quantized, kDequantize)) {
      const Tensor& zero_points = quantized.graph.constants.at(node.inputs[2]);
      EXPECT_EQ(zero_points.type(), DataType::Int8);
      EXPECT_EQ(to_floats(zero_points), std::vector<float>(zero_points.size()));
    }
    for (const Node& conv : nodes_of(quantized, "Conv"))
      EXPECT_TRUE(is_float(quantized.graph.constants.at(conv.inputs[2]).type()));
    EXPECT_EQ(source_of(quantized, nodes_of(quantized, "Softmax")[0], 0), "Gemm");
  }
}

TEST(TensorRT, OnlyTheSkipBranchAndThePoolingGetFurtherPairs) {
  const Model quantized = quantize_for("tensorrt", residual_network());
  for (const Node& add : nodes_of(quantized, "Add")) {
    EXPECT_EQ(source_of(quantized, add, 0), "Conv");
    EXPECT_EQ(source_of(quantized, add, 1), kDequantize);
  }
  EXPECT_EQ(source_of(quantized, nodes_of(quantized, "GlobalAveragePool")[0], 0), kDequantize);
}

TEST(TensorRT, NewVersionsAreTypedHalfExceptInTheKernelsOfInt8Convolutions) {
  const Model quantized = quantize_for("tensorrt", residual_network());
  EXPECT_GE(quantized.opsets.at(""), 19);
  for (const char* op : {"Conv", "Add", "Relu", "MaxPool", "Gemm", "Softmax"}) {
    const bool is_in_kernel = std::ranges::count(std::array<std::string_view, 3>{"Conv", "Add", "Relu"}, op) > 0;
    for (const Node& node : nodes_of(quantized, op))
      EXPECT_EQ(type_of(quantized, node.outputs[0]), is_in_kernel ? DataType::Float32 : DataType::Float16) << node.name;
  }
  ASSERT_EQ(nodes_of(quantized, "Cast").size(), 1);
  EXPECT_EQ(nodes_of(quantized, "Cast")[0].outputs[0], quantized.graph.outputs[0].name);
}

TEST(TensorRT, Version8GetsFloatWeightsAndFp32Types) {
  const Model quantized = quantize_for("tensorrt:8.6", residual_network());
  EXPECT_EQ(quantized.opsets.at(""), 17);
  EXPECT_TRUE(nodes_of(quantized, "Cast").empty());
  for (const Node& node : nodes_of(quantized, kDequantize)) EXPECT_EQ(source_of(quantized, node, 0), "QuantizeLinear");
}

TEST(TensorRT, PrintsTheCommandOfEachVersion) {
  const auto command = [](const char* name) {
    return advice_for(find_target(name), residual_network(), "my dir/q.onnx");
  };
  EXPECT_TRUE(contains(command("tensorrt"),
                       "trtexec '--onnx=my dir/q.onnx' --shapes=x:1x3x8x8 '--saveEngine=my dir/q.trt'  #"));
  EXPECT_TRUE(contains(command("tensorrt:10"), "q.onnx' --stronglyTyped --shapes="));
  EXPECT_TRUE(contains(command("tensorrt:8.6"), "q.onnx' --int8 --fp16 --shapes="));
  EXPECT_FALSE(contains(command("tensorrt"), "warning"));
}

/// MatMul, LayerNorm as exporters spell it out, MatMul.
Model spelled_out_layer_norm() {
  ModelBuilder b;
  const Attributes last{{"axes", Ints{-1}}};
  const std::string x = b.add("MatMul", {b.input("x", {4, 32}), b.random_constant({32, 32})});
  const std::string deviation = b.add("Sub", {x, b.add("ReduceMean", {x}, last)});
  const std::string variance = b.add("ReduceMean", {b.add("Pow", {deviation, b.scalar(2)})}, last);
  const std::string normal = b.add("Div", {deviation, b.add("Sqrt", {b.add("Add", {variance, b.scalar(1e-12F)})})});
  return b.finish({b.add("MatMul", {normal, b.random_constant({32, 32})})});
}

TEST(TensorRT, ASquareThatOverflowsHalfStaysInFp32) {
  constexpr float kSize = 120;  // The deviations reach about 500.
  const Model model = spelled_out_layer_norm();
  const Model quantized = quantize_for("tensorrt", model, kSize);
  for (const char* op : {"Pow", "Add", "Sqrt", "Div"}) {
    EXPECT_EQ(type_of(quantized, nodes_of(quantized, op)[0].outputs[0]), DataType::Float32) << op;
  }
  EXPECT_EQ(type_of(quantized, nodes_of(quantized, "ReduceMean")[1].outputs[0]), DataType::Float32);
  EXPECT_EQ(type_of(quantized, nodes_of(quantized, "MatMul")[1].outputs[0]), DataType::Float16);
  EXPECT_GT(sqnr_between(model, quantized, kSize), 35);
  EXPECT_TRUE(
      contains(advice_for(find_target("tensorrt:8.6"), model, "q.onnx", kSize), "--layerPrecisions=Pow3:fp32,"));
}

TEST(TensorRT, LayersWithHugeValuesStayInFp32WithoutACastAfterTheirDq) {
  constexpr float kSize = 50000;
  ModelBuilder b;
  const Model model = b.finish({b.conv(b.conv(b.input("x", {1, 16, 4, 4}), {16, 16, 1, 1}), {16, 16, 1, 1})});
  const Model quantized = quantize_for("tensorrt", model, kSize);
  EXPECT_EQ(precisions(quantized, "Conv"), "QQ");
  EXPECT_TRUE(nodes_of(quantized, "Cast").empty());
  EXPECT_GT(sqnr_between(model, quantized, kSize), 35);
}

TEST(TensorRT, ATinyChannelGetsAScaleThatHalfCanHold) {
  ModelBuilder b;
  Tensor weights = random_tensor(DataType::Float32, {16, 16}, 3);
  for (float& value : weights.values<float>().first(16)) value *= 1e-6F;
  const Model model =
      b.finish({b.add("Gemm", {b.input("x", {4, 16}), b.constant(weights)}, {{"transB", std::int64_t{1}}})});
  const Model quantized = quantize_for("tensorrt", model);
  for (const Node& node : nodes_of(quantized, kDequantize)) {
    const Tensor& scales = quantized.graph.constants.at(node.inputs[1]);
    EXPECT_EQ(scales.type(), DataType::Float16);
    EXPECT_GE(std::ranges::min(to_floats(scales)), kSmallestHalfScale);
  }
  EXPECT_GT(sqnr_between(model, quantized), 35);
}

TEST(TensorRT, AHalfModelKeepsItsInputAndOutputTypes) {
  ModelBuilder b;
  const Tensor weights = cast(random_tensor(DataType::Float32, {16, 16, 1, 1}, 3), DataType::Float16);
  const std::string x = b.input("x", {1, 16, 4, 4}, DataType::Float16);
  const Model model = b.finish({b.add("Conv", {x, b.constant(weights)})}, DataType::Float16);
  const Model quantized = quantize_for("tensorrt", model);
  EXPECT_EQ(nodes_of(quantized, "QuantizeLinear")[0].inputs[0], "x");
  EXPECT_EQ(type_of(quantized, model.graph.outputs[0].name), DataType::Float16);
  EXPECT_GT(sqnr_between(model, quantized), 35);
}

TEST(TensorRT, MasksAndCoordinatesStayInFp32) {
  ModelBuilder b;
  std::string x = b.conv(b.input("x", {1, 16, 2, 2}), {16, 16, 1, 1});
  x = b.add("Resize", {x, "", b.constant(Tensor::from<float>({4}, {1, 1, 2, 2}))});
  const std::string mask = b.constant(Tensor::from<float>({4}, {0, 0, 0, -3.4e38F}));
  const Model model = b.finish({b.add("Softmax", {b.add("Add", {x, mask})})});
  const Model quantized = quantize_for("tensorrt", model);
  const Node resize = nodes_of(quantized, "Resize")[0];
  EXPECT_EQ(type_of(quantized, resize.outputs[0]), DataType::Float16);
  EXPECT_EQ(type_of(quantized, resize.inputs[2]), DataType::Float32);
  EXPECT_EQ(type_of(quantized, nodes_of(quantized, "Add")[0].outputs[0]), DataType::Float32);
  EXPECT_GT(sqnr_between(model, quantized), 35);
}

TEST(TensorRT, PatternsWithoutAKernelStayFloatByVersion) {
  ModelBuilder b;
  std::string x = b.conv(b.conv(b.input("x", {1, 16, 4, 4}), {16, 16, 1, 1}), {16, 1, 3, 3}, padded(16));
  x = b.add("Mul", {x, b.add("Sigmoid", {x})});
  x = b.add("Add", {b.conv(x, {16, 1, 3, 3}, padded(16)), x});
  x = b.add("ConvTranspose", {x, b.random_constant({16, 8, 2, 2})}, {{"group", std::int64_t{2}}});
  x = b.add("ConvTranspose", {x, b.random_constant({16, 16, 2, 2})});
  const std::string positive = b.random_constant({16}, 0.5F, 1);
  x = b.add("BatchNormalization", {x, positive, positive, positive, positive});
  const Model model = b.finish({b.add("ConvTranspose", {x, b.random_constant({16, 16, 2, 2})})});
  EXPECT_EQ(precisions(quantize_for("tensorrt:8.6", model), "Conv"), "QFF");
  EXPECT_EQ(precisions(quantize_for("tensorrt:10", model), "Conv"), "QQQ");
  EXPECT_EQ(precisions(quantize_for("tensorrt:10", model), "ConvTranspose"), "FFQ");

  const Choices forced{.int8_nodes = {nodes_of(model, "ConvTranspose")[0].name}};
  const std::string error = error_of([&] { quantize_for(find_target("tensorrt"), model, 1, forced); });
  EXPECT_TRUE(contains(error, *forced.int8_nodes.begin()) && contains(error, "grouped ConvTranspose")) << error;
}

TEST(TensorRT, ThinLayersStayFloatUnlessThereAreNoOthers) {
  ModelBuilder b;
  const std::string thin = b.conv(b.conv(b.input("x", {1, 3, 4, 4}), {4, 3, 1, 1}), {12, 4, 1, 1});
  const Model all_thin = b.finish({thin});
  const Model mixed = b.finish({b.conv(b.conv(thin, {16, 12, 1, 1}), {16, 16, 1, 1})});
  EXPECT_EQ(precisions(quantize_for("tensorrt", mixed), "Conv"), "FFQQ");
  EXPECT_EQ(precisions(quantize_for("tensorrt", all_thin), "Conv"), "QQ");
  EXPECT_TRUE(contains(advice_for(find_target("tensorrt"), all_thin), "warning: Every layer is too thin"));
}

TEST(Ort, EveryConvolutionIsAWholeGroup) {
  const Model quantized = quantize_for("ort", residual_network());
  const GraphIndex index(quantized.graph);
  for (const char* op : {"Conv", "Add", "GlobalAveragePool"}) {
    for (const Node& node : nodes_of(quantized, op)) {
      for (int input = 0; input < std::ssize(node.inputs); ++input)
        EXPECT_EQ(source_of(quantized, node, input), kDequantize);
      const Node& after = quantized.graph.nodes.at(index.sole_consumer(node.outputs[0]));
      EXPECT_EQ(after.op, "QuantizeLinear");
      EXPECT_EQ(type_of(quantized, after.outputs[0]), DataType::UInt8);
    }
  }
}

TEST(Ort, AnActivationIsDroppedOnlyIfSaturationDoesItsWork) {
  struct Case {
    bool clips;
    float scale;
    int zero_point;
    bool dropped;
  };
  for (const Case& c : {Case{false, 0.05F, 0, true}, Case{false, 0.05F, 10, false}, Case{true, 6.0F / 255, 0, true},
                        Case{true, 0.05F, 0, false}}) {
    ModelBuilder b;
    const std::string x = b.conv(b.input("x", {1, 4, 8, 8}), {4, 4, 1, 1});
    const std::string y = c.clips ? b.add("Clip", {x, b.scalar(0), b.scalar(6)}) : b.add("Relu", {x});
    const Model model = b.finish({b.quantize_dequantize(y, c.scale, DataType::UInt8, c.zero_point)});
    Model closed = model;
    infer_shapes(closed);
    close_groups_before_activations(closed);
    EXPECT_EQ(nodes_of(closed, c.clips ? "Clip" : "Relu").empty(), c.dropped);
    EXPECT_EQ(source_of(closed, nodes_of(closed, "QuantizeLinear")[0], 0), "Conv");
    EXPECT_TRUE(std::isinf(sqnr_between(model, closed, 12)));
  }
}

TEST(Ort, QLinearFormGivesTheResultsOfTheQdqForm) {
  const Model qlinear = quantize_for("ort:qlinear", residual_network());
  EXPECT_EQ(nodes_of(qlinear, "QLinearConv").size(), 6);
  EXPECT_TRUE(nodes_of(qlinear, "Conv").empty());
  EXPECT_EQ(type_of(qlinear, nodes_of(qlinear, "MaxPool")[0].outputs[0]), DataType::UInt8);
  EXPECT_GT(sqnr_between(quantize_for("ort", residual_network()), qlinear), 45);

  const Model products = quantize_for("ort:qlinear", spelled_out_layer_norm());
  EXPECT_EQ(nodes_of(products, "QLinearMatMul").size(), 2);
  EXPECT_GT(sqnr_between(spelled_out_layer_norm(), products), 30);
}

TEST(X86Runtimes, WeightsCannotSaturateUnlessVnniIsPromised) {
  for (const std::string name : {"ort", "openvino"}) {
    EXPECT_EQ(largest_int8_constant(quantize_for(name, residual_network())), 64);
    EXPECT_FALSE(contains(advice_for(find_target(name), residual_network()), "warning"));
    EXPECT_EQ(largest_int8_constant(quantize_for(name + ":vnni", residual_network())), 127);
    EXPECT_TRUE(
        contains(advice_for(find_target(name + ":vnni"), residual_network()), "warning: The weights use all 8"));
  }
}

}  // namespace
}  // namespace octile::testing
