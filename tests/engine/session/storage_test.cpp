// Which float tensors of a quantized model a GPU stores as halves.

#include <algorithm>

#include "engine/session/suite.h"
#include "graph/fp16_verdicts.h"

namespace octile::testing {
namespace {

constexpr std::int64_t kWidth = 32;

class HalfStorage : public ::testing::Test {
 protected:
  std::string dense(const std::string& x) { return net.add("MatMul", {net.feed(x), net.weights({kWidth, kWidth}, 1)}); }
  std::string normalized(const std::string& x) {
    return net.add("LayerNormalization", {x, net.random_constant({kWidth})});
  }

  /// Expects the results of ONNX Runtime, and says how the first normalization finds its input.
  static DataType stored_type(const Model& model, FloatPrecision precision = FloatPrecision::Auto) {
    Mocked mocked(model, {.float_precision = precision, .allow_fallback = false});
    const TensorMap feed = random_feed(model);
    expect_close(reference_outputs(model, feed), mocked.session.run(feed), 38);
    const std::vector<Step>& steps = mocked.device->programs.at(0).steps;
    const auto found = std::ranges::find_if(
        steps, [](const Step& step) { return std::holds_alternative<Normalization>(step.operation); });
    return steps.at(found - steps.begin()).inputs[0].type;
  }

  /// With a record of calibration, as Octile writes it, that covers none of the inner tensors.
  Model finish(const std::vector<std::string>& outputs) {
    Model model = net.finish(outputs);
    allow_fp16_storage(model, input);
    return model;
  }

  Net net{Quantization::WeightedOnly};
  std::string input = net.input("x", {6, kWidth});
};

TEST_F(HalfStorage, TakesASumOfQuantizedLayers) {
  const Model model = finish({dense(normalized(net.add("Add", {dense(input), dense(input)})))});
  EXPECT_EQ(stored_type(model), DataType::Float16);
  EXPECT_EQ(stored_type(model, FloatPrecision::Fp32), DataType::Float32);
}

TEST_F(HalfStorage, LeavesTheModelsOfOtherQuantizers) {
  EXPECT_EQ(stored_type(net.finish({dense(normalized(net.add("Add", {dense(input), dense(input)})))})),
            DataType::Float32);
}

TEST_F(HalfStorage, LeavesWhatCouldOverflow) {
  EXPECT_EQ(stored_type(finish({dense(normalized(net.add("Mul", {dense(input), net.scalar(1e5F)})))})),
            DataType::Float32);
}

TEST_F(HalfStorage, LeavesWhatRidesOnAnOffset) {
  EXPECT_EQ(stored_type(finish({dense(normalized(net.add("Add", {dense(input), net.scalar(900)})))})),
            DataType::Float32);
}

TEST_F(HalfStorage, LeavesWhatReachesAnOutputUnrounded) {
  const std::string sum = net.add("Add", {dense(input), dense(input)});
  EXPECT_EQ(stored_type(finish({dense(normalized(sum)), net.add("Mul", {sum, net.scalar(640)})})), DataType::Float32);
}

TEST_F(HalfStorage, TakesASumWithAFloatInputOnlyIfCalibrationSawIt) {
  const std::string sum = net.add("Add", {dense(input), input});
  Model model = finish({dense(normalized(sum))});
  EXPECT_EQ(stored_type(model), DataType::Float32);
  allow_fp16_storage(model, sum);
  EXPECT_EQ(stored_type(model), DataType::Float16);
}

TEST_P(OnDevice, StoringHalvesCostsANetworkNoAccuracy) {
  for (const auto network : {mobilenet, detector, autoencoder}) {
    const Model in_float = network(Quantization::None);
    Model model = network(Quantization::WeightedOnly);
    allow_fp16_storage(model, "x");
    const TensorMap feed = random_feed(model);
    const TensorMap truth = reference_outputs(in_float, feed);
    const TensorMap exact = reference_outputs(model, feed);
    const TensorMap actual = open(model).run(feed);
    const Tensor& wanted = truth.at(in_float.graph.outputs[0].name);
    const std::string& name = model.graph.outputs[0].name;
    EXPECT_GE(sqnr_between(wanted, actual.at(name)), sqnr_between(wanted, exact.at(name)) - 1);
  }
}

}  // namespace
}  // namespace octile::testing
