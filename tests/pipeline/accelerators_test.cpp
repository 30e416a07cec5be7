// What NPUs need: grids on every result, 16 bits where 8 are too few, and averages that keep their levels.

#include <cmath>

#include "graph/onnx_io.h"
#include "job.h"
#include "pipeline/commands/lint.h"
#include "support/reference/reference.h"
#include "targets/qdq.h"

namespace octile::testing {
namespace {

class Accelerators : public QuantizeJob {
 protected:
  [[nodiscard]] LayerPlan layer_of(const std::string& op, int number = 0) const {
    std::vector<LayerPlan> layers = plan().layers;
    std::erase_if(layers, [&](const LayerPlan& layer) { return layer.op != op; });
    return layers.at(number);
  }

  /// Each node must read and write integers of one width.
  void expect_one_width_in_each_node() const {
    Model model = load_model(folder / "q.onnx");
    infer_shapes(model);
    const Graph& graph = model.graph;
    const GraphIndex index(graph);
    for (const Node& node : graph.nodes) {
      if (is_quantize(node) || is_dequantize(node)) continue;
      const Node* source = made_by(graph, index, node.inputs[0], "DequantizeLinear");
      const int reader = index.sole_consumer(node.outputs[0]);
      ASSERT_TRUE(source && reader >= 0 && is_quantize(graph.nodes[reader])) << node.name;
      EXPECT_EQ(graph.spec(source->inputs[0])->type, graph.spec(graph.nodes[reader].outputs[0])->type) << node.name;
    }
  }
};

TEST_F(Accelerators, SixteenBitsGoWhereALargeOffsetDrownsTheSignal) {
  options.target = "qnn";
  options.effort = Effort::Default;
  const std::string first = b.conv(b.conv(b.input("x", {1, 8, 6, 6}), {8, 8, 1, 1}), {8, 8, 1, 1});
  const std::string raised = b.add("Abs", {b.add("Add", {b.add("Tanh", {first}), b.scalar(100)})});
  const std::string y = b.conv(b.add("Tanh", {b.add("Sub", {raised, b.scalar(100)})}), {8, 8, 1, 1});
  quantize_model(b.finish({y}), uniform({1, 8, 6, 6}));
  EXPECT_GT(sqnr(y), 28) << said();
  EXPECT_TRUE(result.float_layers.empty());
  EXPECT_EQ(grid_of(raised).format.type, DataType::UInt16);
  EXPECT_FALSE(layer_of("Conv").wide);
  EXPECT_EQ(checker_complaint(folder / "q.onnx"), "");
  expect_one_width_in_each_node();

  const std::string written = bytes_of("q.onnx");
  options.plan = folder / "q.plan.json";
  run();
  EXPECT_TRUE(bytes_of("q.onnx") == written);
}

TEST_F(Accelerators, SixteenBitsCanBeAskedForAndStandInForAFloatTail) {
  options.target = "qnn";
  const std::string inner = b.conv(b.input("x", {1, 8, 6, 6}), {8, 8, 1, 1});
  const std::string y = b.add("Exp", {b.conv(b.conv(inner, {8, 8, 1, 1}), {8, 8, 1, 1})});
  quantize_model(b.finish({y}), uniform({1, 8, 6, 6}));
  EXPECT_TRUE(layer_of("Exp").wide);
  EXPECT_FALSE(layer_of("Conv", 2).wide);
  const double narrow = sqnr(y);

  options.overrides = {layer_of("Conv").name + "=int16"};
  run();
  EXPECT_TRUE(layer_of("Conv").wide);
  EXPECT_FALSE(layer_of("Conv", 2).wide);
  expect_one_width_in_each_node();

  LintOptions linting;
  linting.target = "qnn";
  EXPECT_EQ(lint(folder / "q.onnx", linting).findings.at(0).rule, "not-judged");
  linting.output = folder / "fixed.onnx";
  EXPECT_THROW(lint(folder / "q.onnx", linting), Error);

  options.overrides.clear();
  options.refinement.activation_bits = 16;
  run();
  EXPECT_GT(sqnr(y), narrow + 4);
  options.target = "openvino";
  EXPECT_TRUE(contains(error(), "has no 16-bit activations"));
}

TEST_F(Accelerators, AGeluThatIsSpelledOutBecomesOneNodeForTheHtp) {
  options.target = "qnn";
  const auto number = [&](float value) { return b.constant(Tensor::from({}, std::vector{value})); };
  const std::string x = b.conv(b.input("x", {1, 8, 6, 6}), {8, 8, 1, 1});
  const std::string gate = b.add("Add", {b.add("Erf", {b.add("Div", {x, number(std::sqrt(2.0F))})}), number(1)});
  const std::string y = b.conv(b.add("Mul", {b.add("Mul", {x, gate}), number(0.5F)}), {8, 8, 1, 1});
  quantize_model(b.finish({y}), uniform({1, 8, 6, 6}));
  EXPECT_FALSE(layer_of("Gelu").quantized_inputs.empty());
  EXPECT_GT(sqnr(y), 28);
}

TEST_F(Accelerators, AMaskGetsNoGrid) {
  options.target = "qnn";
  const std::string x = b.input("x", {4, 16});
  const std::string hidden = b.add("Mul", {b.add("Relu", {b.add("Sign", {x})}), b.scalar(-3e38F)});
  const std::string scores = b.add("Add", {b.add("MatMul", {x, b.random_constant({16, 16})}), hidden});
  const std::string y = b.add("MatMul", {b.add("Softmax", {scores}), b.random_constant({16, 16})});
  quantize_model(b.finish({y}), uniform({4, 16}));
  EXPECT_EQ(result.int8_layers, 2);
  EXPECT_GT(sqnr(y), 28);
}

TEST_F(Accelerators, NoLevelsAreSpentOnWhatAHardSwishIgnores) {
  options.target = "rknn";
  const std::string before = b.conv(b.input("x", {1, 8, 6, 6}), {8, 8, 1, 1});
  const std::string y = b.conv(b.add("HardSwish", {before}), {8, 8, 1, 1});
  quantize_model(b.finish({y}), uniform({1, 8, 6, 6}, -20, 20));
  const QuantGrid grid = grid_of(before);
  EXPECT_NEAR(grid.scale * static_cast<float>(grid.zero_point), 3, grid.scale);
  EXPECT_GT(sqnr(y), 33);
}

TEST_F(Accelerators, AnAverageKeepsAGridOfItsOwnInToolsThatWouldTieIt) {
  const std::string images = b.conv(b.input("x", {1, 8, 12, 12}), {8, 8, 1, 1});
  const std::string small = b.add("AveragePool", {images}, {{"kernel_shape", Ints{3, 3}}, {"strides", Ints{3, 3}}});
  const std::string whole = b.add("AveragePool", {small}, {{"kernel_shape", Ints{4, 4}}});
  const std::string mean = b.add("ReduceMean", {images}, {{"axes", Ints{-1, -2}}, {"keepdims", std::int64_t{0}}});
  const std::string y = b.conv(whole, {8, 8, 1, 1});
  const std::string z = b.add("MatMul", {mean, b.random_constant({8, 8})});
  options.target = "rknn";
  quantize_model(b.finish({y, z}), uniform({1, 8, 12, 12}));
  EXPECT_EQ(result.int8_layers, 6);
  EXPECT_GT(std::min(sqnr(y), sqnr(z)), 30);

  options.target = "snpe";
  run();
  EXPECT_EQ(grid_of(small), grid_of(images));
  EXPECT_LT(grid_of(whole).scale, grid_of(small).scale / 3);
}

}  // namespace
}  // namespace octile::testing
