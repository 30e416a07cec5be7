// What the compiler makes of whole networks: the results on every device, and the steps on the mock.

#include <algorithm>
#include <cmath>
#include <set>

#include "core/files.h"
#include "core/tensors.h"
#include "engine/session/suite.h"
#include "graph/onnx_io.h"

namespace octile::testing {
namespace {

using enum Quantization;
using Int = std::int64_t;

template <typename Operation>
std::vector<Step> steps_of(const Mocked& mocked) {
  std::vector<Step> steps = mocked.device->programs.at(0).steps;
  std::erase_if(steps, [](const Step& step) { return !std::holds_alternative<Operation>(step.operation); });
  return steps;
}

/// Runs `model` on the mock and expects the outputs of ONNX Runtime.
void expect_same_results(Mocked& mocked, double least_sqnr) {
  const TensorMap feed = random_feed(mocked.session.model());
  mocked.device->computes = true;
  expect_close(reference_outputs(mocked.session.model(), feed), mocked.session.run(feed), least_sqnr);
}

TEST_P(OnDevice, RunsNetworksWithoutFallback) {
  for (const Quantization quantization : {None, WeightedOnly, Everywhere}) {
    SCOPED_TRACE(static_cast<int>(quantization));
    for (const Model& model :
         {resnet(quantization), mobilenet(quantization), detector(quantization), autoencoder(quantization)}) {
      check(model);
    }
  }
}

TEST(Compiler, FusesAResNetIntoConvolutionsAndPools) {
  Mocked mocked(resnet(Everywhere));
  const std::vector<LayerReport> layers = mocked.layers();
  EXPECT_EQ(layers.size(), 1 + 9 + 2U) << listing(layers);
  EXPECT_EQ(count_copies(layers), 1);
  EXPECT_EQ(int8_mac_share(layers), 1);

  const std::vector<Step>& steps = mocked.device->programs[0].steps;
  EXPECT_EQ(pixel_pitch(steps[1].inputs[0]), 4);
  for (const Step& step : std::span(steps).first(steps.size() - 1))
    EXPECT_TRUE(is_8bit(step.outputs[0].type)) << step.name;
}

TEST(Compiler, NamesEveryNodeInSomeLayer) {
  for (const Model& model : {resnet(Everywhere), detector(WeightedOnly), autoencoder(Everywhere)}) {
    std::set<std::string> named;
    for (const LayerReport& layer : Mocked(model).layers()) named.insert(layer.nodes.begin(), layer.nodes.end());
    for (const Node& node : model.graph.nodes) EXPECT_TRUE(named.contains(node.name)) << node.name;
  }
}

TEST(Compiler, GivesFloatResidualsToConvolutionsWithTwoOutputs) {
  Mocked mocked(resnet(WeightedOnly));
  const std::vector<LayerReport> layers = mocked.layers();
  EXPECT_EQ(int8_mac_share(layers), 1);
  // The image is quantized, and so is the first pool's result, which the first residual needs in float.
  EXPECT_EQ(layers.size(), 2 + 9 + 2U) << listing(layers);
  const std::vector<Step> convolutions = steps_of<Convolution>(mocked);
  const auto has_float_residual = [](const Step& step) {
    return step.inputs.size() == 2 && is_float(step.inputs[1].type);
  };
  EXPECT_EQ(std::ranges::count_if(convolutions, has_float_residual), 3);
  EXPECT_EQ(std::ranges::count_if(convolutions, [](const Step& step) { return step.outputs.size() == 2; }), 1);
}

TEST(Compiler, CopiesOnlyWhereItMust) {
  // Beside the image: the detector's two heads pass scores on, and the auto-encoder unfolds twice and has an NCHW
  // output.
  for (const auto& [model, copies] :
       {std::pair(mobilenet(Everywhere), 1), {detector(Everywhere), 3}, {autoencoder(Everywhere), 4}}) {
    const std::vector<LayerReport> layers = Mocked(model).layers();
    EXPECT_EQ(count_copies(layers), copies) << listing(layers);
    EXPECT_EQ(int8_mac_share(layers), 1);
    for (const LayerReport& layer : layers) {
      EXPECT_TRUE(!layer.reason.empty() || (layer.kernel != "copy" && layer.precision == "int8")) << layer.name;
    }
  }
}

TEST(Compiler, GrowsADenseBlockInOneBuffer) {
  Net net(None);
  std::vector<std::string> features{net.layer(net.input("x", {2, 3, 5, 5}), 3, 8, 3)};
  for (Int channels = 8; channels < 40; channels += 8)
    features.push_back(net.layer(net.add("Tanh", {net.concat(features)}), channels, 8, 3));
  // The second only begins like the others.
  const std::string reordered = net.concat({features[0], features[2], features[1], features[3]});
  Mocked dense(net.finish({net.layer(net.concat(features), 40, 1, 1)}));
  expect_same_results(dense, 100);
  EXPECT_LE(count_copies(dense.layers()), 1) << listing(dense.layers());
  Mocked mixed(net.finish({net.concat(features), reordered, net.concat(features, 2)}));
  expect_same_results(mixed, 100);
}

TEST(Compiler, DoesNotTakeRowsOfRankFourForAnImage) {
  Net net(None);
  const auto linear = [&](const std::string& x) { return net.add("MatMul", {x, net.weights({8, 8}, 1)}); };
  const std::string windows = net.reshape(linear(net.input("x", {4, 9, 8})), {2, 2, 3, 3, 8});
  const std::string merged = net.reshape(net.transpose(windows, {0, 2, 1, 3, 4}), {1, 6, 6, 8});
  const auto rows = [&](Int start, Int end) {
    return net.add("Slice", {merged, net.integers({start}), net.integers({end}), net.integers({1})});
  };
  Mocked mocked(net.finish({linear(net.add("Tanh", {net.concat({rows(1, 6), rows(0, 1)})}))}));
  expect_same_results(mocked, 100);
  for (const Step& step : steps_of<Elementwise>(mocked)) {
    EXPECT_TRUE(step.inputs[0].strides.back() == 1 && step.outputs[0].strides.back() == 1) << step.name;
  }
}

TEST(Compiler, RecognizesActivationsHoweverTheyAreSpelled) {
  using enum Activation::Kind;
  Net net(Quantization::None);
  const std::string input = net.input("x", {2, 8});
  const auto with = [&](const char* op, const std::string& x, float value) {
    return net.add(op, {x, net.scalar(value)});
  };
  const auto times = [&](const std::string& a, const std::string& b) { return net.add("Mul", {a, b}); };
  const auto ramp = [&](const std::string& x) {
    return net.add("Clip", {with("Add", x, 3), net.scalar(0), net.scalar(6)});
  };
  const auto erf_gate = [&](const std::string& x) {
    return with("Add", net.add("Erf", {with("Div", x, std::sqrt(2.0F))}), 1);
  };
  const auto tanh_gate = [&](const std::string& x, const std::string& inner) {
    return times(with("Mul", x, 0.5F), with("Add", net.add("Tanh", {inner}), 1));
  };
  const auto with_power = [&](const std::string& x, float exponent) {
    return with("Mul", net.add("Add", {x, with("Mul", with("Pow", x, exponent), 0.044715F)}), 0.7978846F);
  };
  std::vector<std::string> x(13);
  for (std::string& product : x) product = net.weighted("Gemm", input, {8, 8});
  Mocked mocked(net.finish({
      times(net.add("Sigmoid", {x[0]}), x[0]),
      times(x[1], net.add("HardSigmoid", {x[1]})),
      times(x[2], with("Div", ramp(x[2]), 6)),
      with("Mul", times(x[3], ramp(x[3])), 1.0F / 6),
      with("Mul", times(x[4], erf_gate(x[4])), 0.5F),
      times(with("Mul", x[5], 0.5F), erf_gate(x[5])),
      with("Div", times(x[6], ramp(x[6])), 5),
      times(x[7], net.add("Sigmoid", {with("Mul", x[7], 1.702F)})),
      tanh_gate(x[8], with_power(x[8], 3)),
      tanh_gate(x[9], times(with("Mul", x[9], 0.8F), with("Add", times(with("Mul", x[9], 0.04F), x[9]), 1))),
      tanh_gate(x[10], with_power(x[10], 2)),
      tanh_gate(x[11], with_power(x[11], 5)),
      times(x[12], net.add("Sigmoid", {with("Add", x[12], 1)})),
  }));
  expect_same_results(mocked, 100);
  std::multiset<Activation::Kind> kinds;
  for (const Step& step : steps_of<Convolution>(mocked))
    kinds.insert(std::get<Convolution>(step.operation).activation.kind);
  EXPECT_TRUE(kinds == std::multiset({Silu, Silu, Silu, Silu, HardSwish, HardSwish, HardSwish, Gelu, Gelu, None, None,
                                      None, None}));
}

TEST(Compiler, KeepsEveryRoundingInTheMiddleOfAChain) {
  Net net(Everywhere);
  const std::string x = net.input("x", {1, 8, 4, 4});
  // So coarse that skipping it would ruin the result.
  const auto coarse = [&] { return net.quantize_dequantize(net.layer(x, 8, 8, 1), 0.9F); };
  const std::string gated = net.layer(x, 8, 8, 1);
  Mocked mocked(net.finish({
      net.carry(coarse()),
      net.carry(net.max_pool(coarse(), 2, 2)),
      net.add("Sigmoid", {coarse()}),
      net.add("Add", {coarse(), x}),
      net.carry(net.add("Clip", {coarse(), net.scalar(-0.5F), net.scalar(0.5F)})),
      net.add("Mul", {gated, net.quantize_dequantize(net.add("Sigmoid", {gated}), 0.4F)}),
  }));
  expect_same_results(mocked, 60);
}

TEST(Compiler, FusesAReluBetweenEqualRoundingsAndABatchNormAfterInt8Weights) {
  Net net(Everywhere);
  const auto per_channel = [&](float low) { return net.random_constant({16}, low, 2); };
  const std::string x = net.layer(net.input("x", {1, 3, 4, 4}), 3, 16, 3);
  const std::string y =
      net.add("BatchNormalization", {x, per_channel(-2), per_channel(-2), per_channel(-2), per_channel(1)});
  Mocked mocked(net.finish({net.layer(net.add("Relu", {net.carry(y)}), 16, 1, 1)}));
  expect_same_results(mocked, 38);
  EXPECT_EQ(mocked.layers().size(), 3U) << listing(mocked.layers());
}

TEST(Compiler, LeavesOutTheFusionsThatABackEndRefuses) {
  Mocked mocked(resnet(WeightedOnly));
  mocked.device->refuses = [](const Step& step) {
    return std::holds_alternative<Convolution>(step.operation) && step.inputs.size() + step.outputs.size() > 2;
  };
  expect_same_results(mocked, 38);
  EXPECT_EQ(std::ranges::count_if(steps_of<Elementwise>(mocked), std::not_fn(is_plain_copy)), 3);
}

TEST(Compiler, StoresInnerTensorsAsHalvesOnRequest) {
  Mocked mocked(resnet(None), {.float_precision = FloatPrecision::Fp16});
  const std::vector<LayerReport> layers = mocked.layers();
  EXPECT_EQ(count_copies(layers), 1) << listing(layers);
  for (const LayerReport& layer : std::span(layers).subspan(1)) EXPECT_EQ(layer.precision, "fp16") << layer.name;
  EXPECT_EQ(pixel_pitch(steps_of<Convolution>(mocked)[0].inputs[0]), 4);
}

TEST(Compiler, CompilesLongGraphs) { EXPECT_EQ(Mocked(resnet(Everywhere, 1, 100)).layers().size(), 8 + 2 * 100U); }

std::filesystem::path zoo_model(const std::string& name) {
  return external_data_folder() / "models" / name / "model.onnx";
}

TEST_P(OnDevice, RunsRealDetectorsAndSuperResolutionWithoutFallback) {
  if (!std::filesystem::exists(external_data_folder())) GTEST_SKIP() << "No " << external_data_folder();
  for (const char* name : {"ultraface_rfb320", "fastestdet", "espcn_x3"}) {
    SCOPED_TRACE(name);
    const Model model = load_model(zoo_model(name));
    if (GetParam().name == "mock" || GetParam().kernels == "portable") {
      EXPECT_FALSE(Mocked(model, {.float_precision = GetParam().precision, .allow_fallback = false}).layers().empty());
    } else {
      check(model);
    }
  }
}

TEST_P(OnDevice, SpotsKeywordsAsOnnxRuntimeDoes) {
  if (!std::filesystem::exists(external_data_folder())) GTEST_SKIP() << "No " << external_data_folder();
  constexpr Int kFeatures = 490;
  const Model model = load_model(zoo_model("kws_dscnn_qdq"));
  const MappedFile records = map_file(zoo_model("kws_dscnn_qdq").replace_filename("test.bin"), "data");
  Tensor features(DataType::Float32, {1, kFeatures});
  std::ranges::transform(records.text().substr(1, kFeatures), features.values<float>().begin(), [](char level) {
    return static_cast<float>(static_cast<std::int8_t>(level) - 83) * 0.5847029F;
  });
  const TensorMap feed{{model.graph.inputs[0].name, features}};
  Session session = open(model);
  expect_close(reference_outputs(model, feed), session.run(feed), 30);
  EXPECT_EQ(int8_mac_share(session.inspect(feed)), 1);
}

}  // namespace
}  // namespace octile::testing
