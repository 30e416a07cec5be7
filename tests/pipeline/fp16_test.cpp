// Which float layers of a quantized model a GPU may run in FP16.

#include <algorithm>

#include "graph/fp16_verdicts.h"
#include "graph/onnx_io.h"
#include "job.h"

namespace octile::testing {
namespace {

TEST_F(QuantizeJob, CalibrationSaysWhichFloatLayersSuitFp16) {
  const std::string x = b.input("x", {1, 4, 6, 6});
  // Max keeps the factor and the offset from being folded into the layer.
  const auto layer = [&](float factor, const std::vector<float>& offsets, const std::vector<float>& weights) {
    const std::string y =
        b.add("Add", {b.add("Mul", {x, b.scalar(factor)}), b.constant(Tensor::from({4, 1, 1}, offsets))});
    return b.add("Conv", {b.add("Max", {y, b.scalar(-1e9F)}), b.constant(Tensor::from({1, 4, 1, 1}, weights))});
  };
  const std::vector<float> none(4, 0.0F);
  const std::vector<float> ones(4, 1.0F);
  const std::vector<std::pair<std::string, bool>> cases{
      {layer(255, none, ones), true},
      {layer(2e4F, none, ones), false},
      {layer(1e-6F, none, ones), false},
      {layer(1, {2020, 0, 0, 0}, ones), false},
      {layer(1, {2020, 0, 0, 1}, {1e-4F, 1, 1, 1}), true},
  };
  std::vector<std::string> outputs{b.add("MatMul", {x, b.random_constant({6, 8})})};
  for (const auto& [output, safe] : cases) outputs.push_back(output);
  const Model model = b.finish(outputs);
  options.overrides = {"op:Conv=float"};
  quantize_model(model, uniform({1, 4, 6, 6}));

  const Model written = load_model(folder / "q.onnx");
  const std::vector<LayerPlan> layers = plan().layers;
  const GraphIndex index(model.graph);
  for (const auto& [output, safe] : cases) {
    const std::string& name = model.graph.nodes[index.producer(output)].name;
    EXPECT_EQ(find_fp16_verdict(written, name), safe) << name;
    EXPECT_EQ(std::ranges::find(layers, name, &LayerPlan::name)->fp16, safe) << name;
  }
}

TEST_F(QuantizeJob, CalibrationSaysWhichSumsMayBeStoredInFp16) {
  const std::string x = b.input("x", {1, 6, 8});
  const auto dense = [&](const std::string& y) { return b.add("MatMul", {y, b.random_constant({8, 8})}); };
  const auto sum = [&](float factor, float offset) {
    return b.add("Add", {dense(x), b.add("Add", {b.add("Mul", {x, b.scalar(factor)}), b.scalar(offset)})});
  };
  const std::vector<std::pair<std::string, bool>> cases{
      {sum(2, 1), true}, {sum(2e4F, 1), false}, {sum(2, 2020), false}};
  std::vector<std::string> outputs;
  outputs.reserve(cases.size());
  for (const auto& [tensor, safe] : cases)
    outputs.push_back(dense(b.add("LayerNormalization", {tensor, b.random_constant({8})})));
  options.overrides = {"op:MatMul=int8"};
  quantize_model(b.finish(outputs), uniform({1, 6, 8}));

  const Model written = load_model(folder / "q.onnx");
  const std::vector<std::string> listed = plan().fp16_tensors;
  for (const auto& [tensor, safe] : cases) {
    EXPECT_EQ(allows_fp16_storage(written, tensor), safe) << tensor;
    EXPECT_EQ(std::ranges::count(listed, tensor), safe ? 1 : 0) << tensor;
  }
}

}  // namespace
}  // namespace octile::testing
