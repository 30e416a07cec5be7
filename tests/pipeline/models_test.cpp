// Kinds of models that crash quantizers, or that they silently spoil.

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/tensors.h"
#include "graph/onnx_io.h"
#include "job.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

/// One or two INT8 layers on uniform values keep about 40 dB. A wrong axis or bias leaves under 20.
constexpr double kSound = 30;

Attribute number(std::int64_t value) { return value; }

struct Form {
  std::string name;
  std::string op;
  Shape data;
  Shape weights;
  int scales = 1;
  Shape bias;
  Attributes attributes;
  bool weights_first = false;
};

class LayerForms : public QuantizeJob, public ::testing::WithParamInterface<Form> {};

TEST_P(LayerForms, AreQuantizedAlongTheirOutputChannels) {
  const Form& form = GetParam();
  std::vector<std::string> inputs{b.input("x", form.data), b.random_constant(form.weights)};
  if (form.weights_first) std::swap(inputs[0], inputs[1]);
  if (!form.bias.empty()) inputs.push_back(b.random_constant(form.bias));
  const auto y = b.add(form.op, inputs, form.attributes);
  quantize_model(b.finish({y}), uniform(form.data));
  EXPECT_TRUE(result.passed) << said();
  EXPECT_GT(sqnr(y), kSound);
  EXPECT_GT(result.outputs.at(0).sqnr_db, kSound);
  EXPECT_EQ(plan().layers.at(0).weights.value().scales.size(), form.scales);

  options.target = "ort";
  run();
  EXPECT_GT(sqnr(y), kSound - 5);  // Its results are quantized too, and its weights have 7 bits.
}

const Attributes kTwoGroups{{"group", number(2)}};
const std::vector<Form> kForms{
    {"Conv1d", "Conv", {1, 4, 20}, {6, 4, 3}, 6, {6}},
    {"GroupedConv", "Conv", {1, 4, 7, 7}, {6, 2, 3, 3}, 6, {}, kTwoGroups},
    {"Conv3d", "Conv", {1, 2, 4, 4, 4}, {3, 2, 2, 2, 2}, 3, {3}},
    {"ConvTranspose", "ConvTranspose", {1, 4, 5, 5}, {4, 12, 2, 2}, 12, {12}, {{"strides", Ints{2, 2}}}},
    {"SquareConvTranspose", "ConvTranspose", {1, 4, 5, 5}, {4, 4, 3, 3}, 4, {4}},
    {"GroupedConvTranspose", "ConvTranspose", {1, 4, 5, 5}, {4, 6, 3, 3}, 6, {12}, kTwoGroups},
    {"Gemm", "Gemm", {1, 16}, {16, 9}, 9, {9}},
    {"ScaledGemm", "Gemm", {1, 16}, {9, 16}, 9, {1, 9}, {{"transB", number(1)}, {"alpha", 0.5F}, {"beta", 2.0F}}},
    {"GemmOfTransposedData", "Gemm", {16, 3}, {16, 9}, 9, {3, 9}, {{"transA", number(1)}}},
    {"GemmWithWeightsFirst", "Gemm", {1, 16}, {9, 16}, 9, {9, 1}, {{"transB", number(1)}}, true},
    {"MatMul", "MatMul", {1, 2, 5, 16}, {16, 9}, 9},
    {"MatMulWithWeightsFirst", "MatMul", {1, 16, 5}, {9, 16}, 9, {}, {}, true},
    {"MatMulOfAStack", "MatMul", {1, 1, 5, 16}, {3, 16, 9}},
    {"MatMulOfAVector", "MatMul", {1, 9, 16}, {16}},
};
INSTANTIATE_TEST_SUITE_P(All, LayerForms, ::testing::ValuesIn(kForms),
                         [](const auto& form) { return form.param.name; });

TEST_F(QuantizeJob, AResidualNetworkRunsWhollyInInt8AndShrinks) {
  const Attributes same{{"pads", Ints{1, 1, 1, 1}}};
  const auto stem = b.add("Relu", {b.conv(b.input("x", {-1, 3, 12, 12}), {32, 3, 3, 3}, same)});
  const auto pooled = b.add("MaxPool", {stem}, {{"kernel_shape", Ints{2, 2}}, {"strides", Ints{2, 2}}});
  const auto inner = b.add("Relu", {b.conv(pooled, {32, 32, 3, 3}, same)});
  const auto block = b.add("Relu", {b.add("Add", {b.conv(inner, {32, 32, 3, 3}, same), pooled})});
  const auto y = b.add("Gemm", {b.add("Flatten", {b.add("GlobalAveragePool", {block})}), b.random_constant({32, 10})});
  quantize_model(b.finish({y}), uniform({1, 3, 12, 12}));
  EXPECT_TRUE(result.passed);
  EXPECT_GT(sqnr(y), kSound);
  const TensorMap feed = uniform({2, 3, 12, 12})(0);
  const Tensor in_stock_runtime = run_in_stock_runtime(bytes_of("q.onnx"), feed).at(y);
  EXPECT_EQ(in_stock_runtime.shape(), (Shape{2, 10}));
  EXPECT_EQ(result.int8_layers, 4);
  EXPECT_EQ(result.int8_mac_share, 1);
  EXPECT_LT(result.quantized_bytes, result.float_bytes / 2);
  EXPECT_EQ(grid_of("x").format.type, DataType::Int8);
  EXPECT_EQ(grid_of(stem).format.type, DataType::UInt8);
  EXPECT_EQ(grid_of(stem), grid_of(pooled));
}

TEST_F(QuantizeJob, AnFp16ModelKeepsItsTypesItsHugeValuesAndItsTinyChannel) {
  const auto weights = b.constant(cast(uneven_weights({4, 4, 1, 1}, 0, {0.2F, 1e-6F}), DataType::Float16));
  const auto y = b.add("Conv", {b.input("x", {1, 4, 6, 6}, DataType::Float16), weights});
  const Sampler halves = [](std::uint32_t seed) {
    return TensorMap{{"x", cast(uniform({1, 4, 6, 6}, -50000, 50000)(seed).at("x"), DataType::Float16)}};
  };
  quantize_model(b.finish({y}, DataType::Float16), halves);
  const Tensor got = outputs_of(folder / "q.onnx", halves(99)).at(y);
  ASSERT_EQ(got.type(), DataType::Float16);
  EXPECT_GT(sqnr(y), kSound);
  const auto tiny_channel = [](const Tensor& output) {
    const std::vector<float> values = to_floats(output);
    return Tensor::from({36}, std::vector(values.begin() + 36, values.begin() + 72));
  };
  EXPECT_GT(sqnr_between(tiny_channel(outputs_of(folder / "float.onnx", halves(99)).at(y)), tiny_channel(got)), kSound);
}

TEST_F(QuantizeJob, LayersThatShareWeightsAndABiasEachGetTheirOwnInt32Bias) {
  const auto x = b.input("x", {1, 4, 6, 6});
  const auto weights = b.random_constant({4, 4, 1, 1});
  const auto bias = b.random_constant({4});
  const auto near = b.add("Conv", {x, b.add("Identity", {weights}), bias});
  const auto far = b.add("Conv", {b.add("Mul", {b.add("Sin", {x}), b.scalar(10)}), weights, bias});
  for (const char* target : {"octile", "ort"}) {
    options.target = target;
    quantize_model(b.finish({near, far}), uniform({1, 4, 6, 6}));
    EXPECT_EQ(result.int8_layers, 2);
    EXPECT_GT(std::min(sqnr(near), sqnr(far)), kSound) << target;
  }
}

TEST_F(QuantizeJob, BodiesOfIfAndLoopKeepTheirCapturedWeightsAndAreReported) {
  const auto weights = b.random_constant({8, 8});
  const auto outer = b.add("MatMul", {b.input("x", {1, 8}), weights});
  const auto body = [&](const std::string& name, const std::string& input) {
    Graph graph{.name = name,
                .nodes = {{.name = name, .op = "MatMul", .inputs = {input, weights}, .outputs = {name + "_y"}}}};
    graph.outputs = {{.name = name + "_y", .type = DataType::Float32}};
    return graph;
  };
  const auto shared = [](Graph graph) { return Attribute(std::make_shared<const Graph>(std::move(graph))); };
  const auto positive = b.add("Greater", {b.add("ReduceSum", {"x"}, {{"keepdims", number(0)}}), b.scalar(0)});
  const auto chosen = b.add("If", {positive},
                            {{"then_branch", shared(body("then", outer))}, {"else_branch", shared(body("else", "x"))}});
  Graph step = body("step", "carried");
  step.inputs = {{"trip", DataType::Int64, true}, {"go", DataType::Bool, true}, {"carried", DataType::Float32}};
  step.nodes.push_back({.name = "on", .op = "Identity", .inputs = {"go"}, .outputs = {"go_on"}});
  step.outputs.insert(step.outputs.begin(), {"go_on", DataType::Bool, true});
  const auto trips = b.constant(Tensor::from<std::int64_t>({}, {2}));
  const auto y = b.add("MatMul", {b.add("Loop", {trips, "", chosen}, {{"body", shared(step)}}), weights});
  Model model = b.finish({y});
  model.graph.outputs[0] = {y, DataType::Float32, true, {1, 8}};
  quantize_model(model, uniform({1, 8}));
  EXPECT_EQ(result.int8_layers, 2);
  EXPECT_GT(sqnr(y), 25);
  EXPECT_TRUE(contains(said(), "this If holds 2 layers") && contains(said(), "this Loop holds 1 layer")) << said();
}

TEST_F(QuantizeJob, ACustomOperatorPassesThroughAtTheEndAndIsRefusedBeforeALayer) {
  const auto features = b.conv(b.input("x", {1, 4, 6, 6}), {4, 4, 1, 1});
  const auto custom = b.add("VendorNms", {features});
  const auto with_domain = [&](const std::string& output) {
    Model model = b.finish({output});
    model.graph.nodes[1].domain = "vendor";
    model.graph.outputs[0] = {output, DataType::Float32, true, {1, 4, 6, 6}};
    model.opsets["vendor"] = 1;
    return model;
  };
  quantize_model(with_domain(custom), uniform({1, 4, 6, 6}));
  EXPECT_EQ(result.outputs.at(0).name, features);
  EXPECT_GT(result.outputs.at(0).sqnr_db, kSound);
  EXPECT_EQ(load_model(folder / "q.onnx").graph.nodes.back().op, "VendorNms");

  save_model(with_domain(b.conv(custom, {4, 4, 1, 1})), folder / "float.onnx");
  EXPECT_TRUE(contains(error(), "vendor::VendorNms")) << error();
  options.outputs = {features};
  run();
  EXPECT_EQ(load_model(folder / "q.onnx").graph.outputs.at(0).name, features);
}

TEST_F(QuantizeJob, ADetectorsTailAndIndicesStayFloatAndEmptyResultsAreLegal) {
  const auto features = b.add("Relu", {b.conv(b.input("x", {1, 4, 6, 6}), {8, 4, 1, 1})});
  const auto head = [&](std::int64_t channels) {
    return b.add("Reshape", {b.add("Sigmoid", {b.conv(features, {channels, 8, 1, 1})}), b.integers({1, channels, 36})});
  };
  const auto corners = b.add("Mul", {head(4), b.scalar(640)});
  const auto scores = head(1);
  const auto both = b.add("Concat", {corners, scores}, {{"axis", number(1)}});
  const auto boxes = b.add("Transpose", {corners}, {{"perm", Ints{0, 2, 1}}});
  const auto kept = b.add("NonMaxSuppression", {boxes, scores, b.integers({5}), b.scalar(0.5F), b.scalar(2)});
  const auto found =
      b.add("Gather", {boxes, b.add("Gather", {kept, b.integers({2})}, {{"axis", number(1)}})}, {{"axis", number(1)}});
  quantize_model(b.finish({both, found}), uniform({1, 4, 6, 6}));
  EXPECT_TRUE(result.passed) << said();
  EXPECT_EQ(plan().tensors.size(), 2);
  EXPECT_EQ(result.outputs.at(0).name, both);
  EXPECT_GT(result.outputs.at(0).worst_slice_sqnr_db, kSound);
  EXPECT_EQ(outputs_of(folder / "q.onnx", uniform({1, 4, 6, 6})(0)).at(found).size(), 0);
}

TEST_F(QuantizeJob, AnOldOpsetIsUpgradedAndItsClipKept) {
  ModelBuilder old(10);
  const auto clipped =
      old.add("Clip", {old.conv(old.input("x", {1, 4, 6, 6}), {8, 4, 1, 1})}, {{"min", 0.0F}, {"max", 6.0F}});
  const auto y = old.add("Relu", {old.conv(clipped, {8, 8, 1, 1})});
  Model model = old.finish({y});
  for (Node& node : model.graph.nodes) node.name.clear();
  quantize_model(model, uniform({1, 4, 6, 6}, -10, 10));
  EXPECT_GT(sqnr(y), kSound);
  EXPECT_GE(load_model(folder / "q.onnx").opsets.at(""), 13);
}

TEST_F(QuantizeJob, MaskedAttentionKeepsItsResolution) {
  const auto x = b.input("x", {1, 32, 32});
  const auto project = [&] { return b.add("MatMul", {x, b.random_constant({32, 32}, -0.2F, 0.2F)}); };
  const auto scores = b.add("MatMul", {project(), b.add("Transpose", {project()}, {{"perm", Ints{0, 2, 1}}})});
  std::vector<float> mask(32);
  mask[1] = -std::numeric_limits<float>::infinity();
  mask[2] = std::numeric_limits<float>::lowest();
  mask[3] = -10000;
  const auto weights = b.add("Softmax", {b.add("Add", {scores, b.constant(Tensor::from({32}, mask))})});
  const auto y = b.add("MatMul", {weights, project()});
  for (const char* target : {"octile", "ort", "tensorrt"}) {
    options.target = target;
    quantize_model(b.finish({y, weights}), uniform({1, 32, 32}));
    EXPECT_GT(std::min(sqnr(weights), sqnr(y)), 22) << target;
    const std::vector<float> row = to_floats(outputs_of(folder / "q.onnx", uniform({1, 32, 32})(0)).at(weights));
    EXPECT_EQ(row[1] + row[2] + row[3], 0) << target;
  }
}

TEST_F(QuantizeJob, DeadAndNearlyDeadChannelsYieldTheirBiasAndADeadTensorIsFlagged) {
  const auto x = b.input("x", {1, 3, 6, 6});
  const auto weights = b.constant(uneven_weights({3, 1, 3, 3}, 0, {1, 0, 1e-9F}));
  const auto y = b.add("Conv", {x, weights, b.constant(Tensor::from<float>({3}, {0, 2, 3}))}, {{"group", number(3)}});
  const auto dead = b.add("Relu", {b.add("Sub", {b.conv(x, {3, 3, 1, 1}), b.scalar(100)})});
  const auto after = b.conv(dead, {3, 3, 1, 1});
  for (const char* target : {"octile", "ort"}) {
    options.target = target;
    quantize_model(b.finish({y, after}), uniform({1, 3, 6, 6}));
    const std::vector<float> got = to_floats(outputs_of(folder / "q.onnx", uniform({1, 3, 6, 6})(0)).at(y));
    EXPECT_NEAR(got[16], 2, 0.03) << target;
    EXPECT_NEAR(got[32], 3, 0.03) << target;
    EXPECT_LT(3 / (grid_of("x").scale * plan().layers.at(0).weights.value().scales[2]), 2e9);
    EXPECT_TRUE(contains(said(), "widened in 1 layer") && contains(said(), "warning: The tensor '" + dead)) << said();
  }
}

TEST_F(QuantizeJob, EqualizationSavesADepthwiseBlockWithUnevenChannels) {
  const auto wide =
      b.add("Conv", {b.input("x", {1, 8, 8, 8}), b.constant(uneven_weights({8, 8, 1, 1}, 0, {100, 1, 1, 1}))});
  const auto weights = b.constant(uneven_weights({8, 1, 3, 3}, 0, {0.01F, 1, 1, 1}));
  const auto y = b.add("HardSwish", {b.add("Conv", {b.add("Relu", {wide}), weights}, {{"group", number(8)}})});
  options.effort = Effort::Fast;
  options.overrides = {"*=int8"};
  quantize_model(b.finish({y}), uniform({1, 8, 8, 8}));
  const double before = sqnr(y);
  options.effort = Effort::Default;
  run();
  EXPECT_GT(sqnr(y), std::max(before + 12, 28.0));

  const std::string written = bytes_of("q.onnx");
  options.overrides.clear();
  options.plan = folder / "q.plan.json";
  run();
  EXPECT_TRUE(bytes_of("q.onnx") == written);
}

TEST_F(QuantizeJob, AnEqualizationThatShowsNoGainIsKeptOnlyForGroupedLayers) {
  // One wide channel of the input makes the output poor. The branch that can be equalized is too faint to change it.
  const Sampler lopsided = [](std::uint32_t seed) {
    TensorMap feed = uniform({1, 8, 8, 8})(seed);
    for (float& value : feed.at("x").values<float>().first(64)) value *= 30;
    return feed;
  };
  options.overrides = {"*=int8"};
  for (const std::int64_t groups : {1, 2}) {
    b = ModelBuilder();
    const auto x = b.input("x", {1, 8, 8, 8});
    const auto poor = b.add("Conv", {x, b.constant(uneven_weights({8, 8, 1, 1}, 1, {0, 1, 1, 1, 1, 1, 1, 1}))});
    const auto hidden = b.add("Relu", {b.add("Conv", {x, b.random_constant({8, 8, 1, 1})})});
    const auto faint = b.constant(uneven_weights({8, 8 / groups, 1, 1}, 0, {1e-12F}));
    const auto y = b.add("Add", {poor, b.add("Conv", {hidden, faint}, {{"group", number(groups)}})});
    quantize_model(b.finish({y}), lopsided);
    EXPECT_LT(sqnr(y), 22) << groups;
    EXPECT_EQ(plan().equalizations.empty(), groups == 1) << groups;
  }
}

class OutlierChannels : public QuantizeJob {
 protected:
  /// Two of 64 channels are `factor` times the rest, and the layer that reads them cares for the rest.
  std::string build(float factor, bool movable) {
    std::vector<float> gains(64, 1);
    std::vector<float> losses(64, 1);
    gains[3] = gains[40] = factor;
    losses[3] = losses[40] = 1 / factor;
    const auto first = b.add("MatMul", {b.input("x", {1, 8, 64}), b.random_constant({64, 64})});
    auto normal = b.add("LayerNormalization", {first, b.constant(Tensor::from({64}, gains))});
    if (!movable) normal = b.add("Transpose", {normal}, {{"perm", Ints{1, 0, 2}}});
    return b.add("MatMul", {normal, b.constant(uneven_weights({64, 4}, 0, losses))});
  }
};

TEST_F(OutlierChannels, MoveIntoTheWeightsAfterALayerNorm) {
  const auto y = build(100, true);
  quantize_model(b.finish({y}), uniform({1, 8, 64}));
  EXPECT_EQ(result.int8_layers, 2);
  EXPECT_GT(sqnr(y), kSound);
}

TEST_F(OutlierChannels, ThatCollapseAnOutputAreRepairedOrElseFailTheJob) {
  const auto y = build(1000, false);
  options.effort = Effort::Fast;
  quantize_model(b.finish({y}), uniform({1, 8, 64}));
  EXPECT_TRUE(result.passed) << said();
  EXPECT_EQ(result.int8_layers, 1);
  EXPECT_GT(sqnr(y), kSound);

  options.overrides = {"op:MatMul=int8"};
  run();
  EXPECT_FALSE(result.passed);
  EXPECT_TRUE(contains(said(), "warning: The output '" + y + "' has collapsed") && contains(said(), "Outlier channels"))
      << said();
}

TEST_F(QuantizeJob, AutoKeepsRarePeaksThatAPercentileWouldClip) {
  // The output answers only to the one value in 20,000 that lies far down the negative tail.
  const auto weights = b.constant(Tensor::from<float>({1, 1, 1, 1}, {-1}));
  const auto y = b.add(
      "Relu", {b.add("Conv", {b.input("x", {1, 1, 100, 200}), weights, b.constant(Tensor::from<float>({1}, {-2}))})});
  const Sampler peaks = [](std::uint32_t seed) {
    TensorMap feed = uniform({1, 1, 100, 200})(seed);
    feed["x"].values<float>()[seed] = -10.0F - static_cast<float>(seed % 4);
    return feed;
  };
  quantize_model(b.finish({y}), peaks);
  EXPECT_GT(sqnr(y), 35);
  EXPECT_EQ(plan().tensors.at(0).clipped_share, 0);

  options.calibrator = "percentile";
  run();
  EXPECT_FALSE(result.passed);
}

TEST_F(QuantizeJob, RefusesAModelThatIsAlreadyQuantized) {
  save_model(b.finish({b.quantize_dequantize(b.input("x", {1, 4}), 0.1F)}), folder / "float.onnx");
  EXPECT_TRUE(contains(error(), "already quantized"));
}

}  // namespace
}  // namespace octile::testing
