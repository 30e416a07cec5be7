// Embedding tables, and ONNX Runtime's fused operators.

#include <algorithm>

#include "graph/onnx_io.h"
#include "job.h"
#include "quant/model/preparation.h"

namespace octile::testing {
namespace {

constexpr std::int64_t kWords = 2048;
constexpr std::int64_t kWidth = 32;

class TableJob : public QuantizeJob {
 protected:
  std::string embed(const Tensor& table) {
    constant = b.constant(table);
    return b.add("Gather", {constant, b.input("x", {1, 16}, DataType::Int64)});
  }

  /// How many tables' worth of bytes the written model holds, if each element takes one.
  [[nodiscard]] std::int64_t stored_tables() const { return std::ssize(bytes_of("q.onnx")) / (kWords * kWidth); }

  const Tensor words = uneven_weights({kWords, kWidth}, 0, {1, 0.01F, 3});
  const Sampler ids = [](std::uint32_t seed) {
    return TensorMap{{"x", random_tensor(DataType::Int64, {1, 16}, seed, -kWords, kWords - 1)}};
  };
  std::string constant;
};

TEST_F(TableJob, RowsGoToInt8UnlessARuleKeepsThem) {
  const auto y = b.add("MatMul", {embed(words), b.random_constant({kWidth, 8})});
  quantize_model(b.finish({y}), ids);
  EXPECT_EQ(stored_tables(), 1);
  EXPECT_GT(sqnr(y), 30);

  const std::string written = bytes_of("q.onnx");
  options.plan = folder / "q.plan.json";
  run();
  EXPECT_TRUE(bytes_of("q.onnx") == written);

  options.plan.clear();
  options.keep_float = {"op:Gather"};
  run();
  EXPECT_EQ(stored_tables(), 4);
  EXPECT_TRUE(contains(said(), "decides the table of 1 lookup")) << said();
}

TEST_F(TableJob, ATiedTableIsStoredOnce) {
  const auto hidden = b.add("MatMul", {embed(words), b.random_constant({kWidth, kWidth})});
  const auto y = b.add("MatMul", {hidden, b.add("Transpose", {constant})});
  quantize_model(b.finish({y}), ids);
  EXPECT_EQ(stored_tables(), 1);
  EXPECT_GT(sqnr(y), 28);
}

TEST_F(TableJob, ATableThatNeedsMoreBitsStaysInFloat) {
  // What matters lies in small columns beside a large one.
  std::vector<float> columns(kWidth, 1);
  columns[0] = 2000;
  const auto small = b.add("Slice", {embed(uneven_weights({kWords, kWidth}, 1, columns)), b.integers({1}),
                                     b.integers({kWidth}), b.integers({2})});
  const auto y = b.add("MatMul", {small, b.random_constant({kWidth - 1, 8})});
  quantize_model(b.finish({y}), ids);
  EXPECT_TRUE(plan().tables.empty());
  EXPECT_GT(sqnr(y), 30);
}

TEST_F(QuantizeJob, ARuleThatCanChangeNothingSaysSo) {
  options.keep_float = {"op:Softmax"};
  const auto y = b.add("Softmax", {b.add("MatMul", {b.input("x", {4, 8}), b.random_constant({8, 8})})});
  quantize_model(b.finish({y}), uniform({4, 8}));
  EXPECT_TRUE(contains(said(), "It changes nothing")) << said();
}

TEST_F(QuantizeJob, FusedAttentionIsQuantizedUnlessThePlanKnewItFused) {
  const auto x = b.add("MatMul", {b.input("x", {1, 6, kWidth}), b.random_constant({kWidth, kWidth}, -0.3F, 0.3F)});
  const auto y =
      b.add("Attention", {x, b.random_constant({kWidth, 3 * kWidth}, -0.2F, 0.2F), b.random_constant({3 * kWidth})},
            {{"num_heads", std::int64_t{2}}});
  Model model = b.finish({y});
  model.graph.nodes.back().domain = "com.microsoft";
  model.opsets["com.microsoft"] = 1;
  model.graph.outputs[0] = {y, DataType::Float32, true, {1, 6, kWidth}};
  quantize_model(model, uniform({1, 6, kWidth}));
  EXPECT_EQ(std::ranges::count(plan().layers, true, &LayerPlan::int8), 2);
  EXPECT_GT(sqnr(y), 30);

  Plan earlier = plan();
  earlier.model_hash = hash_graph(load_model(folder / "float.onnx").graph);
  earlier.equalizations.clear();
  earlier.layers.resize(1);
  std::erase_if(earlier.tensors, [](const TensorPlan& tensor) { return tensor.name != "x"; });
  options.plan = folder / "earlier.plan.json";
  save_plan(earlier, options.plan);
  run();
  EXPECT_EQ(load_model(folder / "q.onnx").graph.nodes.back().op, "Attention");
}

}  // namespace
}  // namespace octile::testing
