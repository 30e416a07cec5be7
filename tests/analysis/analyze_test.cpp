#include "octile/analyze.h"

#include <algorithm>
#include <cmath>

#include "graph/onnx_io.h"
#include "networks.h"

namespace octile::testing {
namespace {

class Analyze : public QuantizeJob {
 protected:
  Analyze() { options.report = false; }

  [[nodiscard]] Analysis analysis(const std::string& first = "float.onnx", const std::string& second = "q.onnx") const {
    return analyze(folder / first, folder / second,
                   {.data = {.path = folder / "samples", .max_samples = 8}, .engine = options.engine});
  }

  static const LayerAnalysis& layer(const Analysis& analysis, const std::string& name) {
    return analysis.layers.at(std::ranges::find(analysis.layers, name, &LayerAnalysis::name) - analysis.layers.begin());
  }

  /// Two convolutions; the channels between them differ a hundredfold in size.
  Model uneven_pair() {
    Tensor first = random_tensor(DataType::Float32, {16, 16, 1, 1}, 1);
    Tensor second = random_tensor(DataType::Float32, {16, 16, 1, 1}, 2);
    for (int i = 0; i < 16; ++i) {
      first.values<float>()[5 * 16 + i] *= 100;
      second.values<float>()[i * 16 + 5] /= 100;
    }
    const std::string inner = b.add("Relu", {b.add("Conv", {b.input("x", kSampleShape), b.constant(first)})});
    return b.finish({b.add("Conv", {inner, b.constant(second)})});
  }
};

TEST_F(Analyze, RanksTheSensitiveLayerOfFiftyFirstAndNotThoseThatInheritItsError) {
  const auto [model, sensitive] = deep_classifier(24);
  options.effort = Effort::Fast;
  options.overrides = {"*=int8"};
  quantize_model(model, uniform(kSampleShape));
  ASSERT_EQ(result.int8_layers, 50);

  const Analysis found = analysis();
  EXPECT_TRUE(found.notes.empty());
  EXPECT_EQ(found.layers.front().name, sensitive);
  RecordProperty("share", std::to_string(found.layers.front().effect->share));
  EXPECT_GT(found.layers.front().effect->share, 0.5);
  EXPECT_EQ(found.layers.front().remedy, "--keep-float " + sensitive);
  const LayerAnalysis& last = layer(found, model.graph.nodes.back().name);
  EXPECT_GT(last.own_sqnr_db, last.total_sqnr_db + 15);
  EXPECT_NEAR(last.total_sqnr_db, sqnr(model.graph.outputs[0].name), 3);
}

TEST_F(Analyze, FindsTheSensitiveLayerAmongSoManyThatNeighboursAreMeasuredTogether) {
  std::string x = b.input("x", kSampleShape);
  std::string sensitive;
  for (int layer = 0; layer < 600; ++layer) {
    const float size = layer == 333 ? 0.5F : 1e-3F;
    const std::string branch = b.add("Conv", {x, b.random_constant({16, 16, 1, 1}, -size, size)});
    if (layer == 333) sensitive = branch.substr(0, branch.find('_'));
    x = b.add("Add", {x, b.add("Sin", {branch})});
  }
  options.effort = Effort::Fast;
  quantize_model(b.finish({x}), uniform(kSampleShape), 2);

  const Analysis found =
      analyze(folder / "float.onnx", folder / "q.onnx", {.data = {.path = folder / "samples", .max_samples = 1}});
  ASSERT_EQ(found.layers.size(), 600);
  EXPECT_TRUE(contains(found.notes.at(0), "2 neighbours at once"));
  EXPECT_TRUE(found.layers[0].name == sensitive || found.layers[1].name == sensitive);
  EXPECT_GT(found.layers[0].effect->share + found.layers[1].effect->share, 0.9);
}

TEST_F(Analyze, OwnErrorIsThatOfTheLayerQuantizedAlone) {
  options.effort = Effort::Fast;
  const std::string inner = b.conv(b.input("x", kSampleShape), {16, 16, 3, 3});
  const std::string y = b.conv(b.add("Relu", {inner}), {16, 16, 1, 1});
  const Sampler sample = [](std::uint32_t) { return uniform(kSampleShape)(0); };
  quantize_model(b.finish({y}), sample, 8);
  const LayerAnalysis last = layer(analysis(), "Conv2");
  EXPECT_NEAR(last.total_sqnr_db, sqnr(y), 0.05);

  options.keep_float = {"Conv0"};
  run();
  EXPECT_NEAR(last.own_sqnr_db, sqnr(y), 0.05);
  EXPECT_LT(last.total_sqnr_db, last.own_sqnr_db);
  EXPECT_GT(last.weights_sqnr_db, last.own_sqnr_db);
}

TEST_F(Analyze, NamesClippingAndARemedyThatWorks) {
  options.overrides = {"Conv0=range:-0.5:0.5", "Conv0=int8"};
  const std::string y = b.conv(b.input("x", kSampleShape), {16, 16, 1, 1});
  quantize_model(b.finish({y}), uniform(kSampleShape));
  const LayerAnalysis clipped = analysis().layers.at(0);
  EXPECT_EQ(clipped.cause, "clipping");
  EXPECT_NEAR(clipped.clipped_share, 0.5, 0.05);
  ASSERT_EQ(clipped.remedy, "--override Conv0=minmax");

  options.overrides = {"Conv0=minmax"};
  run();
  EXPECT_GT(sqnr(y), clipped.own_sqnr_db + 20);
}

TEST_F(Analyze, NamesOutlierChannels) {
  options.effort = Effort::Fast;
  options.overrides = {"*=int8"};
  quantize_model(uneven_pair(), uniform(kSampleShape));
  EXPECT_EQ(analysis().layers.front().name, "Conv2");
  EXPECT_EQ(analysis().layers.front().outlier_channels, Ints{5});
}

TEST_F(Analyze, RescaledChannelsAreNoErrorWithOrWithoutThePlan) {
  quantize_model(uneven_pair(), uniform(kSampleShape));
  ASSERT_FALSE(plan().equalizations.empty());
  const Analysis with_plan = analysis();
  EXPECT_TRUE(with_plan.notes.empty());
  EXPECT_TRUE(std::isfinite(layer(with_plan, "Conv0").weights_sqnr_db));

  std::filesystem::remove(folder / "q.plan.json");
  const Analysis without = analysis();
  EXPECT_TRUE(contains(without.notes.at(0), "errors of weights are left out"));
  for (const Analysis* found : {&with_plan, &without}) {
    for (const LayerAnalysis& each : found->layers) EXPECT_GT(each.own_sqnr_db, 30) << each.name;
  }
}

TEST_F(Analyze, FindsLayersByTheirWeightsInOtherTargetsForms) {
  options.effort = Effort::Fast;
  options.overrides = {"*=int8"};
  const auto [model, sensitive] = deep_classifier(3);
  for (const char* target : {"ort", "ort:qlinear", "tensorrt:11"}) {
    options.target = target;
    quantize_model(model, uniform(kSampleShape));
    Model renamed = load_model(folder / "q.onnx");
    for (Node& node : renamed.graph.nodes) node.name = "other/" + node.name;
    save_model(renamed, folder / "foreign.onnx");
    const Analysis found = analysis("float.onnx", "foreign.onnx");
    EXPECT_EQ(found.layers.front().name, sensitive) << target;
    EXPECT_TRUE(std::isfinite(found.layers.front().weights_sqnr_db)) << target;
  }
}

TEST_F(Analyze, RefusesModelsThatDoNotBelongTogether) {
  quantize_model(uneven_pair(), uniform(kSampleShape));
  save_model(deep_classifier(1).model, folder / "other.onnx");
  const auto error = [&](const char* first, const char* second) {
    return error_of([&] { static_cast<void>(analysis(first, second)); });
  };
  EXPECT_TRUE(contains(error("q.onnx", "float.onnx"), "float model first"));
  EXPECT_TRUE(contains(error("float.onnx", "float.onnx"), "none of its layers is quantized"));
  EXPECT_TRUE(contains(error("other.onnx", "q.onnx"), "made for another model"));
}

}  // namespace
}  // namespace octile::testing
