// Quantizing LSTM and GRU layers.

#include "graph/recurrent.h"

#include "graph/onnx_io.h"
#include "job.h"

namespace octile::testing {
namespace {

constexpr std::int64_t kUnits = 16;
const Shape kSequence{6, 1, 8};
const Shape kState{1, 1, kUnits};

/// A layer that reads "x", with weights up to `bound`.
std::vector<std::string> add_layer(ModelBuilder& b, const std::string& op, float bound, const std::string& first = "") {
  const std::int64_t rows = (op == "LSTM" ? 4 : 3) * kUnits;
  Attributes attributes{{"hidden_size", kUnits}};
  if (op == "GRU") attributes["linear_before_reset"] = std::int64_t{1};
  return b.add_with_outputs(op,
                            {b.input("x", kSequence), b.random_constant({1, rows, kSequence[2]}, -bound, bound),
                             b.random_constant({1, rows, kUnits}, -bound, bound), "", "", first},
                            2, attributes);
}

Sampler with_first_state(float bound) {
  return [=](std::uint32_t seed) {
    TensorMap feed = uniform(kSequence)(seed);
    feed["h"] = random_tensor(DataType::Float32, kState, seed, -bound, bound);
    return feed;
  };
}

float written_scale(const ScratchFolder& folder, const std::string& node) {
  return find_hidden_scale(load_model(folder / "q.onnx"), node).value_or(0);
}

TEST_F(QuantizeJob, TheHiddenStateIsCalibratedInsideTheRecurrenceAndTravelsWithPlanAndModel) {
  const std::string last = add_layer(b, "LSTM", 0.1F)[1];
  Model model = b.finish({last});
  model.graph.nodes[0].outputs[0] = "";
  quantize_model(model, uniform(kSequence));
  EXPECT_TRUE(result.passed) << said();
  EXPECT_EQ(result.int8_mac_share, 1);
  EXPECT_GT(result.outputs.at(0).sqnr_db, 38);
  EXPECT_GT(sqnr(last), 38);

  const LayerPlan layer = plan().layers.at(0);
  const RecurrencePlan recurrence = layer.recurrence.value_or(RecurrencePlan{});
  EXPECT_EQ(recurrence.weights.scales.size(), 4 * kUnits);
  EXPECT_LT(recurrence.hidden_scale, 0.3F / 127);
  EXPECT_EQ(written_scale(folder, layer.name), recurrence.hidden_scale);

  const std::string first = bytes_of("q.onnx");
  options.plan = folder / "q.plan.json";
  run();
  EXPECT_TRUE(bytes_of("q.onnx") == first);
}

TEST_F(QuantizeJob, AFirstStateBeyondOneWidensTheHiddenScaleOrKeepsTheLayerInFloat) {
  const Model model = b.finish({add_layer(b, "GRU", 0.3F, b.input("h", kState))[0]});
  quantize_model(model, with_first_state(3));
  EXPECT_NEAR(written_scale(folder, "GRU0") * 127, 3, 0.1);
  EXPECT_GT(result.outputs.at(0).sqnr_db, 35);

  std::filesystem::remove(folder / "q.onnx");
  quantize_model(model, with_first_state(100));
  EXPECT_PRED2(contains, said(), "its first hidden state reaches");
  EXPECT_EQ(written_scale(folder, "GRU0"), 0);
}

TEST_F(QuantizeJob, OtherTargetsKeepRecurrentLayersInFloat) {
  options.target = "ort";
  quantize_model(b.finish({b.add("MatMul", {add_layer(b, "LSTM", 0.3F)[0], b.random_constant({kUnits, 4})})}),
                 uniform(kSequence));
  EXPECT_PRED2(contains, said(), "the target has no INT8 kernel for LSTM");
  EXPECT_EQ(written_scale(folder, "LSTM0"), 0);
}

TEST_F(QuantizeJob, AChaoticRecurrentLayerGoesBackToFloat) {
  const std::string last = add_layer(b, "GRU", 30)[1];
  const std::string output = b.add("MatMul", {last, b.random_constant({kUnits, 4})});
  options.effort = Effort::Fast;
  quantize_model(b.finish({output}), uniform(kSequence));
  EXPECT_TRUE(result.passed) << said();
  EXPECT_PRED2(contains, said(), "GRU0: in INT8 it causes");
  EXPECT_GT(sqnr(output), 30);
}

TEST_F(QuantizeJob, ACollapseThatOnlyTheRoundedStateCausesIsRepaired) {
  Tensor input_weights(DataType::Float32, {1, 9, 1});
  Tensor recurrent_weights(DataType::Float32, {1, 9, 3});
  // Unit 0 saturates and sets the scale. Unit 1 stays under half a step, and unit 2 amplifies it.
  input_weights.values<float>()[6] = 20;
  input_weights.values<float>()[7] = 0.003F;
  recurrent_weights.values<float>()[8 * 3 + 1] = 300;
  const std::string states =
      b.add("GRU", {b.input("x", {6, 1, 1}), b.constant(input_weights), b.constant(recurrent_weights)},
            {{"hidden_size", std::int64_t{3}}, {"linear_before_reset", std::int64_t{1}}});
  const std::string last_unit = b.add("Gather", {states, b.integers({2})}, {{"axis", std::int64_t{3}}});
  quantize_model(b.finish({b.add("MatMul", {last_unit, b.random_constant({1, 4})})}), uniform({6, 1, 1}));
  EXPECT_TRUE(result.passed) << said();
  EXPECT_PRED2(contains, said(), "GRU0: in INT8 it causes");
}

}  // namespace
}  // namespace octile::testing
