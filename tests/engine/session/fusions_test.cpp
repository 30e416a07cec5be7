// Spellings that the compiler brings to fewer steps: each must keep its results, and take no more steps than it needs.

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/session/suite.h"

namespace octile::testing {
namespace {

void expect_steps(const Model& model, std::int64_t work, std::int64_t copies) {
  const std::vector<LayerReport> layers = Mocked(model).layers();
  EXPECT_EQ(std::ssize(layers) - count_copies(layers), work) << listing(layers);
  EXPECT_EQ(count_copies(layers), copies) << listing(layers);
}

std::string project(Net& net, const std::string& fed, std::int64_t inputs, std::int64_t outputs) {
  return net.add("MatMul", {fed, net.weights({inputs, outputs}, 1)});
}

std::string silu(Net& net, const std::string& x) { return net.add("Mul", {x, net.add("Sigmoid", {x})}); }

std::string channels(Net& net, const std::string& x, std::int64_t first, std::int64_t end, std::int64_t axis) {
  return net.add("Slice", {x, net.integers({first}), net.integers({end}), net.integers({axis})});
}

TEST_P(OnDevice, MultipliesAGateInItsLayers) {
  for (const Quantization quantization : {Quantization::None, Quantization::WeightedOnly, Quantization::Everywhere}) {
    for (const bool is_one_layer : {false, true}) {
      Net net(quantization);
      const std::string x = net.feed(net.input("x", {2, 9, 32}));
      const std::string both = is_one_layer ? project(net, x, 32, 80) : "";
      const auto half = [&](int i) {
        return is_one_layer ? channels(net, both, 40 * i, 40 * i + 40, 2) : project(net, x, 32, 40);
      };
      const std::string gated = net.add("Mul", {net.carry(half(0)), net.carry(silu(net, half(1)))});
      const Model model = net.finish({project(net, net.feed(gated), 40, 16)});
      check(model);
      expect_steps(model, 2, quantization == Quantization::None ? 0 : 1);
    }
  }
}

TEST_P(OnDevice, MultipliesHalvesThatAreRoundedTogether) {
  Net net(Quantization::Everywhere);
  const std::string both = net.layer(net.input("x", {2, 16, 5, 6}), 16, 48, 3);
  const std::string gate = net.carry(net.add("Sigmoid", {channels(net, both, 24, 48, 1)}));
  const std::string gated = net.add("Mul", {channels(net, net.carry(both), 0, 24, 1), gate});
  const Model model = net.finish({net.layer(gated, 24, 16, 1)});
  check(model);
  expect_steps(model, 2, 2);
}

TEST_P(OnDevice, AttendsWithSamplesAndHeadsAsOneAxis) {
  Net net(Quantization::None);
  const std::string x = net.input("x", {3, 10, 32});
  const auto heads = [&](std::int64_t depth) {
    const std::string split = net.reshape(project(net, x, 32, 4 * depth), {3, 10, 4, depth});
    return net.reshape(net.transpose(split, {0, 2, 1, 3}), {12, 10, depth});
  };
  std::string scores = net.add("MatMul", {heads(8), net.transpose(heads(8), {0, 2, 1})});
  scores = net.reshape(net.add("Add", {net.reshape(scores, {3, 4, 10, 10}), net.input("mask", {3, 1, 1, 10})}),
                       {12, 10, 10});
  const std::string mixed = net.add("MatMul", {net.add("Softmax", {scores}), heads(16)});
  const std::string joined = net.reshape(net.transpose(net.reshape(mixed, {3, 4, 10, 16}), {0, 2, 1, 3}), {3, 10, 64});
  const Model model = net.finish({project(net, joined, 64, 32)});
  check(model);
  expect_steps(model, 3, 0);
}

TEST_P(OnDevice, AttendsByCosinesWithATemperatureForEachHead) {
  Net net(Quantization::WeightedOnly);
  const std::string x = net.feed(net.input("x", {2, 10, 32}));
  const auto heads = [&] { return net.transpose(net.reshape(project(net, x, 32, 64), {2, 10, 4, 16}), {0, 2, 1, 3}); };
  const auto directions = [&] {
    const std::string own = heads();
    const std::string length = net.add("Clip", {net.add("ReduceL2", {own}, {{"axes", Ints{3}}}), net.scalar(1e-12F)});
    return net.add("Div", {own, net.add("Expand", {length, net.integers({2, 4, 10, 16})})});
  };
  const std::string cosines = net.add("MatMul", {directions(), net.transpose(directions(), {0, 1, 3, 2})});
  const std::string tempered = net.add("Mul", {cosines, net.random_constant({4, 1, 1}, 2, 9)});
  const std::string scores = net.add("Add", {tempered, net.random_constant({1, 4, 10, 10})});
  const Model model = net.finish({net.add("MatMul", {net.add("Softmax", {scores}), heads()})});
  check(model);
  Mocked mocked(model);
  const std::vector<LayerReport> layers = mocked.layers();
  const auto attends_in_halves = [](const Step& step) {
    return std::holds_alternative<Attention>(step.operation) && step.inputs[0].type == DataType::Float16;
  };
  EXPECT_TRUE(std::ranges::any_of(mocked.device->programs.at(0).steps, attends_in_halves)) << listing(layers);
}

TEST_P(OnDevice, ScalesAndActivatesThePartsOfAConcatenation) {
  Net net(Quantization::WeightedOnly);
  const std::string x = net.feed(net.input("x", {2, 16, 5, 6}));
  std::string joined = net.concat({net.layer(x, 16, 32, 1), net.layer(x, 16, 16, 3)});
  joined = net.add("Add", {net.add("Mul", {joined, net.random_constant({48, 1, 1})}), net.random_constant({48, 1, 1})});
  const Model model = net.finish({net.layer(silu(net, joined), 48, 16, 1)});
  check(model);
  const std::vector<LayerReport> layers = Mocked(model).layers();
  EXPECT_EQ(std::ssize(layers) - count_copies(layers), 3) << listing(layers);
}

TEST_P(OnDevice, ScalesAndActivatesTokensBetweenReshapes) {
  Net net(Quantization::None);
  const std::string rows = net.reshape(project(net, net.input("x", {2, 9, 32}), 32, 48), {18, 48});
  const std::string scaled = net.reshape(net.add("Mul", {rows, net.random_constant({48})}), {2, 9, 48});
  const Model model = net.finish({net.add("HardSwish", {scaled})});
  check(model);
  expect_steps(model, 1, 0);
}

TEST_P(OnDevice, WritesImagesStraightIntoTheirStack) {
  Net net(Quantization::WeightedOnly);
  const std::string x = net.input("x", {2, 16, 5, 6});
  const auto branch = [&](std::int64_t kernel) {
    return net.add("Unsqueeze", {net.layer(x, 16, 32, kernel), net.integers({1})});
  };
  const std::string weighed = net.add("Mul", {net.concat({branch(1), branch(3)}), net.random_constant({2, 32, 1, 1})});
  const std::string sum = net.add("ReduceSum", {weighed, net.integers({1})}, {{"keepdims", std::int64_t{0}}});
  const Model model = net.finish({net.layer(sum, 32, 16, 1)});
  check(model);
  expect_steps(model, 4, 2);  // The input and the output have their channels first.
}

TEST_P(OnDevice, MultipliesInTheSumThatFollows) {
  Net net(Quantization::None);
  const std::string product = net.add("Mul", {net.input("mask", {3, 21, 1}), net.input("x", {3, 21, 40})});
  const Model model = net.finish({net.add("ReduceSum", {product, net.integers({1})})});
  check(model);
  expect_steps(model, 1, 0);
}

TEST_P(OnDevice, SkipsAMaskThatHidesNothing) {
  for (const bool is_inverted : {false, true}) {
    for (const float hidden_from : {4.0F, 3.0F}) {
      Net net(Quantization::None);
      const std::string positions = net.constant(Tensor::from({4}, std::vector<float>{0, 1, 2, 3}));
      const std::string mask = net.add(is_inverted ? "GreaterOrEqual" : "Less", {positions, net.scalar(hidden_from)});
      const std::string x = net.add("Softmax", {net.input("x", {3, 4})});
      const std::string fill = net.scalar(-5);
      const Model model =
          net.finish({net.add("Softmax", {net.add("Where", {mask, is_inverted ? fill : x, is_inverted ? x : fill})})});
      check(model);
      if (hidden_from == 4) expect_steps(model, 2, 0);
    }
  }
}

/// y = x; y[box] = 2 * updates, with indices that are too many to be folded.
Model slice_assignment(const Shape& shape, const Shape& corner, const Shape& box, std::int64_t last_step = 1) {
  Net net(Quantization::None);
  std::vector<std::string> coordinates;
  for (std::size_t axis = 0; axis < box.size(); ++axis) {
    Shape line(box.size() - axis, 1);
    std::vector<std::int64_t> values(line[0] = box[axis]);
    for (std::int64_t i = 0; i < box[axis]; ++i)
      values[i] = corner[axis] + i * (axis + 1 == box.size() ? last_step : 1);
    const std::string all = net.add("Expand", {net.constant(Tensor::from(line, values)), net.integers(box)});
    coordinates.push_back(net.add("Unsqueeze", {all, net.integers({-1})}));
  }
  const std::string updates = net.add("Mul", {net.input("updates", box), net.scalar(2)});
  return net.finish({net.add("ScatterND", {net.input("x", shape), net.concat(coordinates, -1), updates})});
}

TEST(Fusions, AssignsToLargeSlices) {
  const Shape shape{5803, 5805};
  const Shape box{5800, 5801};
  const Model model = slice_assignment(shape, {1, 4}, box);
  const TensorMap feed = random_feed(model);
  std::vector<float> expected = to_floats(feed.at("x"));
  const std::vector<float> updates = to_floats(feed.at("updates"));
  for (std::int64_t i = 0; i < std::ssize(updates); ++i)
    expected[(1 + i / box[1]) * shape[1] + 4 + i % box[1]] = 2 * updates[i];
  Session session(model, {.allow_fallback = false});
  EXPECT_TRUE(to_floats(session.run(feed).begin()->second) == expected);
}

TEST(Fusions, TakesNoStridedAssignmentForABox) {
  EXPECT_THROW(Mocked(slice_assignment({5800, 11602}, {0, 1}, {5800, 5801}, 2)).layers(), Error);
}

TEST_P(OnDevice, SamplesOnAGrid) {
  for (const std::string padding : {"zeros", "border", "reflection"}) {
    for (const std::int64_t corners : {0, 1}) {
      Net net(Quantization::None);
      const std::string x = net.layer(net.input("x", {2, 8, 7, 9}), 8, 12, 1);
      check(net.finish({net.add("GridSample", {x, net.input("grid", {2, 5, 6, 2})},
                                {{"padding_mode", padding}, {"align_corners", corners}})}));
    }
  }
}

}  // namespace
}  // namespace octile::testing
