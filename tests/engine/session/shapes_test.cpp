// One compilation for many shapes.

#include <algorithm>
#include <functional>
#include <thread>

#include "core/tensors.h"
#include "engine/session/suite.h"

namespace octile::testing {
namespace {

using Int = std::int64_t;
using Shapes = std::map<std::string, Shape>;

constexpr Int kHeads = 2;
constexpr Int kWidth = 32;
constexpr Int kWords = 40;

/// A model, shapes to run it at in turn, and how many programs they may take.
struct Traffic {
  std::string name;
  Model model;
  std::vector<Shapes> shapes;
  std::size_t programs = 1;
};

/// Computes with sizes as exporters do.
class ShapedNet : public Net {
 public:
  explicit ShapedNet(Int opset = 17) : Net(Quantization::WeightedOnly, opset) {}

  std::string number(Int value) { return constant(Tensor::from<Int>({}, {value})); }
  std::string length(const std::string& x, Int axis) { return add("Gather", {add("Shape", {x}), number(axis)}); }
  std::string list(const std::vector<std::string>& numbers) {
    std::vector<std::string> parts = numbers;
    for (std::string& part : parts) part = add("Unsqueeze", {part, integers({0})});
    return concat(parts, 0);
  }
  std::string range(const std::string& first, const std::string& end) { return add("Range", {first, end, number(1)}); }
  std::string to(const std::string& x, DataType type) { return add("Cast", {x}, {{"to", static_cast<Int>(type)}}); }
  std::string linear(const std::string& x) { return add("MatMul", {feed(x), weights({kWidth, kWidth}, 1)}); }

  std::string heads(const std::string& x) {
    const std::string shape = list({length(x, 0), length(x, 1), number(kHeads), number(-1)});
    return transpose(add("Reshape", {linear(x), shape}), {0, 2, 1, 3});
  }
  std::string attend(const std::string& x, const std::string& keys, const std::string& values,
                     const std::string& mask) {
    const std::string scores = add("Mul", {add("MatMul", {heads(x), transpose(keys, {0, 1, 3, 2})}), scalar(0.25F)});
    const std::string context = add("MatMul", {add("Softmax", {add("Add", {scores, mask})}), values});
    return add("Add", {x, linear(add("Reshape", {transpose(context, {0, 2, 1, 3}), add("Shape", {x})}))});
  }
  std::string embed(const std::string& ids, const std::string& positions) {
    return add("Add", {add("Gather", {random_constant({kWords, kWidth}), ids}),
                       add("Gather", {random_constant({kWords, kWidth}), positions})});
  }
  std::string hiding(const std::string& shown) { return add("Where", {shown, scalar(0), scalar(-1e9F)}); }
  std::string causal(const std::string& first, const std::string& end) {
    return add("LessOrEqual", {range(number(0), end), add("Unsqueeze", {range(first, end), integers({1})})});
  }
};

Traffic encoder() {
  ShapedNet net;
  const std::string ids = net.input("ids", {-1, -1}, DataType::Int64);
  const std::string shown = net.add("Greater", {net.input("mask", {-1, -1}), net.scalar(-1.5F)});
  const std::string x = net.embed(ids, net.range(net.number(0), net.length(ids, 1)));
  const std::string y =
      net.attend(x, net.heads(x), net.heads(x), net.hiding(net.add("Unsqueeze", {shown, net.integers({1, 2})})));
  const std::string last =
      net.add("Gather", {y, net.add("Sub", {net.length(ids, 1), net.number(1)})}, {{"axis", Int{1}}});
  // The first sample's sizes are those of the heads, which must not be mistaken for them.
  Traffic traffic{"encoder", net.finish({y, net.linear(last)}), {}, 2};
  for (const Shape& shape : {Shape{2, 2}, {3, 16}, {2, 7}, {5, 40}, {1, 9}, {1, 33}, {3, 16}, {4, 3}})
    traffic.shapes.push_back({{"ids", shape}, {"mask", shape}});
  return traffic;
}

Traffic cached_decoder() {
  ShapedNet net;
  const std::string ids = net.input("ids", {1, -1}, DataType::Int64);
  const std::string past = net.input("past", {1, kHeads, -1, kWidth / kHeads});
  const std::string total = net.add("Add", {net.length(past, 2), net.length(ids, 1)});
  const std::string x = net.embed(ids, net.range(net.length(past, 2), total));
  const std::string present = net.concat({past, net.heads(x)}, 2);
  const std::string mask =
      net.add("Add", {net.hiding(net.causal(net.length(past, 2), total)), net.input("bias", {-1})});
  Traffic traffic{"cached decoder", net.finish({net.attend(x, present, present, mask), present}), {}, 3};
  for (const auto& [earlier, tokens] : {std::pair(0, 5), {5, 1}, {6, 1}, {7, 1}, {8, 4}, {0, 19}, {19, 1}, {20, 9}})
    traffic.shapes.push_back({{"ids", {1, tokens}}, {"past", {1, kHeads, earlier, 16}}, {"bias", {earlier + tokens}}});
  return traffic;
}

Traffic causal_decoder() {
  ShapedNet net;
  const std::string x = net.input("x", {-1, -1, kWidth});
  const std::string mask = net.hiding(net.causal(net.number(0), net.length(x, 1)));
  return {"causal decoder",
          net.finish({net.attend(x, net.heads(x), net.heads(x), mask)}),
          {{{"x", {2, 6, kWidth}}}, {{"x", {3, 70, kWidth}}}, {{"x", {2, 2, kWidth}}}}};
}

/// Its mask is causal up to eight tokens, and is a window beyond.
Traffic windowed_decoder() {
  ShapedNet net;
  const std::string x = net.input("x", {1, -1, kWidth});
  const std::string positions = net.range(net.number(0), net.length(x, 1));
  const std::string age = net.add("Sub", {net.add("Unsqueeze", {positions, net.integers({1})}), positions});
  const std::string shown =
      net.add("And", {net.add("GreaterOrEqual", {age, net.number(0)}), net.add("Less", {age, net.number(8)})});
  return {"windowed decoder",
          net.finish({net.attend(x, net.heads(x), net.heads(x), net.hiding(shown))}),
          {{{"x", {1, 5, kWidth}}}, {{"x", {1, 8, kWidth}}}, {{"x", {1, 9, kWidth}}}, {{"x", {1, 30, kWidth}}}},
          2};
}

/// Counts positions past the padding, as RoBERTa does, and ranks its results.
Traffic counting_encoder() {
  ShapedNet net;
  const std::string ids = net.input("ids", {-1, -1}, DataType::Int64);
  const std::string shown = net.to(net.add("Not", {net.add("Equal", {ids, net.number(1)})}), DataType::Int32);
  const std::string counts = net.add("Mul", {net.add("CumSum", {shown, net.number(1)}), shown});
  const std::string x = net.embed(ids, net.add("Add", {net.to(counts, DataType::Int64), net.number(1)}));
  const std::string best = net.add_with_outputs("TopK", {net.linear(x), net.integers({3})}, 2)[0];
  const std::string square = net.add("Trilu", {net.add("MatMul", {x, net.transpose(x, {0, 2, 1})})});
  return {"counting encoder",
          net.finish({net.add("Tile", {best, net.integers({1, 2, 1})}), square}),
          {{{"ids", {2, 6}}}, {{"ids", {3, 31}}}, {{"ids", {2, 9}}}}};
}

/// As ONNX Runtime's `quantize_dynamic` writes a layer.
Traffic dynamically_quantized() {
  ShapedNet net;
  const auto data = net.add_with_outputs("DynamicQuantizeLinear", {net.input("x", {-1, -1, kWidth})}, 3);
  const std::string weights = net.constant(random_tensor(DataType::Int8, {kWidth, 48}, 3, -64, 63));
  const std::string sums = net.to(net.add("MatMulInteger", {data[0], weights, data[2]}), DataType::Float32);
  const std::string y = net.add("Mul", {sums, net.add("Mul", {data[1], net.random_constant({48}, 0.01F, 0.02F)})});
  return {"dynamic INT8",
          net.finish({net.add("Add", {y, net.random_constant({48})})}),
          {{{"x", {2, 6, kWidth}}}, {{"x", {3, 41, kWidth}}}, {{"x", {2, 2, kWidth}}}}};
}

Traffic images(std::string name, Model model, const std::vector<Shape>& shapes, std::size_t programs = 1) {
  Traffic traffic{std::move(name), std::move(model), {}, programs};
  for (const Shape& shape : shapes) traffic.shapes.push_back({{"x", shape}});
  traffic.model.graph.inputs[0].shape = {-1, shapes[0][1], -1, -1};
  return traffic;
}

/// Resizes to the size of another tensor, pads automatically under a stride, and normalizes whole images.
Traffic pyramid() {
  ShapedNet net;
  const std::string fine = net.layer(net.input("x", {-1, 3, -1, -1}), 3, 16, 3);
  const std::string coarse =
      net.weighted("Conv", fine, {16, 16, 3, 3}, {{"strides", Ints{2, 2}}, {"auto_pad", std::string("SAME_UPPER")}});
  const std::string back =
      net.add("Resize", {coarse, "", "", net.add("Shape", {fine})}, {{"mode", std::string("linear")}});
  const std::string sum = net.add("InstanceNormalization",
                                  {net.add("Add", {fine, back}), net.random_constant({16}), net.random_constant({16})});
  const std::string mirrored =
      net.add("Pad", {sum, net.integers({0, 0, 1, 2, 0, 0, 2, 1})}, {{"mode", std::string("reflect")}});
  const std::string boxes = net.reshape(net.transpose(net.layer(mirrored, 16, 8, 3), {0, 2, 3, 1}), {0, -1, 4});
  return images("pyramid", net.finish({boxes}), {{2, 3, 9, 12}, {2, 3, 10, 11}, {3, 3, 31, 6}, {2, 3, 9, 12}});
}

std::vector<Traffic> all_traffic() {
  constexpr Quantization kQuantized = Quantization::WeightedOnly;
  return {encoder(),
          cached_decoder(),
          causal_decoder(),
          windowed_decoder(),
          counting_encoder(),
          dynamically_quantized(),
          pyramid(),
          images("resnet", resnet(kQuantized), {{2, 3, 24, 24}, {3, 3, 37, 50}, {2, 3, 17, 19}, {1, 3, 24, 40}}, 2),
          images("mobilenet", mobilenet(kQuantized), {{2, 3, 18, 18}, {4, 3, 10, 35}, {2, 3, 27, 9}}),
          images("autoencoder", autoencoder(kQuantized), {{2, 3, 16, 16}, {2, 3, 24, 32}, {3, 3, 40, 16}})};
}

TensorMap feed_of(const Model& model, const Shapes& shapes) {
  TensorMap feed;
  for (const TensorSpec& input : model.graph.inputs) {
    const bool words = input.type == DataType::Int64;
    feed[input.name] = random_tensor(input.type, shapes.at(input.name), 7, words ? 0 : -2, words ? kWords - 1 : 2);
  }
  return feed;
}

TEST_P(OnDevice, RunsChangingShapes) {
  for (const Traffic& traffic : all_traffic()) {
    Session session = open(traffic.model);
    for (int turn = 0; const Shapes& shapes : traffic.shapes) {
      SCOPED_TRACE(traffic.name + " " + std::to_string(turn++));
      const TensorMap feed = feed_of(traffic.model, shapes);
      const TensorMap expected = reference_outputs(traffic.model, feed);
      // A GPU launches kernel by kernel, then as a graph, then perhaps with other kernels.
      for (int run = 0; run < (GetParam().name == "cuda" ? turn % 5 + 1 : 1); ++run)
        expect_close(expected, session.run(feed), backend().uses_host_memory() ? 38 : 27);
    }
  }
}

TEST_P(OnDevice, ContextsRunChangingShapesAtOnce) {
  const std::size_t contexts = GetParam().name == "mock" ? 1 : 4;  // The mock's memory has no lock.
  const Traffic traffic = encoder();
  const Session engine = open(traffic.model);
  std::vector<std::jthread> threads;
  threads.reserve(contexts);
  for (std::size_t first = 0; first < contexts; ++first) {
    threads.emplace_back([&, first] {
      Session context = engine.new_context();
      for (std::size_t turn = first; turn < first + 12; ++turn) {
        const TensorMap feed = feed_of(traffic.model, traffic.shapes[turn * 3 % traffic.shapes.size()]);
        expect_close(reference_outputs(traffic.model, feed), context.run(feed), 27);
      }
    });
  }
}

TEST_P(OnDevice, TimingLayersLeavesNoBadIndexBehind) {
  const Traffic traffic = counting_encoder();
  Session session = open(traffic.model);
  const TensorMap feed = feed_of(traffic.model, traffic.shapes[1]);
  session.inspect(feed);
  expect_close(reference_outputs(traffic.model, feed), session.run(feed), 27);
}

TEST_P(OnDevice, RunsLayersBehindSelectionsNatively) {
  ShapedNet net;
  const auto positive_rows = [&](const std::string& rows, const std::string& scores) {
    return net.add("Compress", {rows, net.add("Greater", {scores, net.scalar(0)})}, {{"axis", Int{0}}});
  };
  const std::string scores = net.input("scores", {-1});
  const std::string chosen = net.linear(positive_rows(net.linear(net.input("x", {-1, kWidth})), scores));
  const std::string margins = net.add("Sub", {positive_rows(scores, scores), net.scalar(1)});
  const Model model = net.finish({net.linear(positive_rows(chosen, margins)), chosen});
  Session session = open(model, true);
  TensorMap feed;
  for (const auto& [rows, highest] : {std::pair(30, 2.0F), {9, 2.0F}, {30, 0.5F}, {30, -1.0F}, {1, 2.0F}, {50, 3.0F}}) {
    feed = {{"x", random_tensor(DataType::Float32, {rows, kWidth}, 1, -2, 2)},
            {"scores", random_tensor(DataType::Float32, {rows}, rows, -2, highest)}};
    const TensorMap expected = reference_outputs(model, feed);
    for (const auto& [name, actual] : session.run(feed)) {
      ASSERT_EQ(actual.shape(), expected.at(name).shape());
      if (actual.size() > 0) expect_close({{name, expected.at(name)}}, {{name, actual}}, 27);
    }
  }
  const std::vector<LayerReport> layers = session.inspect(feed);
  EXPECT_EQ(std::ranges::count_if(layers,
                                  [](const LayerReport& layer) {
                                    return !layer.fallback && layer.precision == "int8" && layer.multiply_adds > 0;
                                  }),
            3)
      << listing(layers);
}

TEST(Shapes, FewProgramsServeThemAll) {
  for (const Traffic& traffic : all_traffic()) {
    Mocked mocked(traffic.model);
    mocked.device->computes = false;
    for (const Shapes& shapes : traffic.shapes) mocked.session.run(feed_of(traffic.model, shapes));
    EXPECT_EQ(mocked.device->programs.size(), traffic.programs) << traffic.name;
  }
}

TEST(Shapes, AnOpenSizeCostsNoStep) {
  for (const Traffic& traffic : all_traffic()) {
    const TensorMap feed = feed_of(traffic.model, traffic.shapes[0]);
    Model fixed = traffic.model;
    for (TensorSpec& input : fixed.graph.inputs) input.shape = feed.at(input.name).shape();
    const std::vector<LayerReport> open = Mocked(traffic.model).session.inspect(feed);
    // But for looking up the positions, which a fixed shape does once.
    const bool embeds = feed.contains("ids");
    EXPECT_LE(open.size(), Mocked(fixed).session.inspect(feed).size() + embeds) << traffic.name << listing(open);
  }
}

TEST(Shapes, PositionsAreLookedUpOnTheDeviceInAnInt8Table) {
  ShapedNet net;
  const std::string x = net.input("x", {1, -1, kWidth});
  const std::string table = net.constant(random_tensor(DataType::Int8, {kWords, kWidth}, 1, -9, 9));
  const std::string rows = net.add("Gather", {table, net.range(net.number(0), net.length(x, 1))});
  Mocked mocked(net.finish({net.linear(net.add("Add", {x, net.to(rows, DataType::Float32)}))}));
  mocked.session.run({{"x", random_tensor(DataType::Float32, {1, 5, kWidth}, 1, -1, 1)}});
  EXPECT_TRUE(std::ranges::any_of(mocked.device->programs.at(0).steps,
                                  [](const Step& step) { return std::holds_alternative<Gather>(step.operation); }));
}

TEST(Shapes, ACausalMaskIsADiagonalAtEveryLength) {
  const Traffic traffic = causal_decoder();
  Mocked mocked(traffic.model);
  mocked.session.run(feed_of(traffic.model, traffic.shapes[0]));
  EXPECT_TRUE(std::ranges::any_of(mocked.device->programs.at(0).steps, [](const Step& step) {
    return std::holds_alternative<Attention>(step.operation) && std::get<Attention>(step.operation).diagonal == 0;
  }));
}

TEST_P(OnDevice, RefusesAShapeThatTheModelCannotTakeAfterOthers) {
  const auto refusal = [&](const Traffic& traffic, const Shapes& wrong) {
    Session session = open(traffic.model);
    const TensorMap feed = feed_of(traffic.model, traffic.shapes[0]);
    session.run(feed);
    std::string error = error_of([&] { session.run(feed_of(traffic.model, wrong)); });
    expect_close(reference_outputs(traffic.model, feed), session.run(feed), 27);
    return error;
  };
  EXPECT_TRUE(
      contains(refusal(encoder(), {{"ids", {2, 5}}, {"mask", {2, 6}}}), "Use the shapes that it was exported for"));
  EXPECT_TRUE(contains(refusal(encoder(), {{"ids", {2, kWords + 1}}, {"mask", {2, kWords + 1}}}), "out of range"));
  EXPECT_TRUE(contains(refusal(all_traffic().back(), {{"x", {2, 3, 20, 16}}}), "(Concat) fails"));
}

}  // namespace
}  // namespace octile::testing
