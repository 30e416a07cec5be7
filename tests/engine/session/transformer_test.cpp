// Transformers, as exporters spell them.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <set>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/session/suite.h"
#include "graph/fp16_verdicts.h"

namespace octile::testing {
namespace {

using enum Quantization;
using Int = std::int64_t;

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
constexpr Int kHeads = 2;
constexpr Int kHead = 16;
constexpr Int kWidth = kHeads * kHead;
constexpr Int kWords = 50;
constexpr int kBlocks = 2;

enum class Spelling : std::uint8_t {
  Additive,  ///< Opset 14: LayerNorm as arithmetic, scaled scores, and (1 - mask) * lowest.
  Filled,    ///< Scaled queries, and a Where between the scores and a fill.
  Fused,     ///< PyTorch's fused attention: scaled queries and keys, a mask for each layer, and a guard against NaN.
  Operator,  ///< Opset 23: Attention and RMSNormalization, with products of rank 2 between reshapes.
};

constexpr std::array kSpellings{Spelling::Additive, Spelling::Filled, Spelling::Fused, Spelling::Operator};

Attributes to(DataType type) { return {{"to", static_cast<Int>(type)}}; }

class Transformer : public Net {
 public:
  Transformer(Quantization quantization, Spelling spelling)
      : Net(quantization, spelling == Spelling::Additive   ? 14
                          : spelling == Spelling::Operator ? 23
                                                           : 17),
        spelling_(spelling) {}

  /// Puts gains before the feed-forward products, as SmoothQuant does.
  Transformer& smoothed() {
    smoothed_ = true;
    return *this;
  }

  /// Normalizes after each sum, as BERT does. The batch and the length are dynamic.
  Model text_encoder() {
    const std::string ids = input("ids", {-1, -1}, DataType::Int64);
    mask_ = add("Unsqueeze", {input("mask", {-1, -1}, DataType::Int64), integers({1, 2})});
    const std::string length = add("Slice", {add("Shape", {ids}), integers({1}), integers({2})});
    const std::string positions = add("Slice", {random_constant({40, kWidth}), integers({0}), length});
    std::string x = normalize(add("Add", {add("Gather", {random_constant({kWords, kWidth}), ids}), positions}));
    for (int block = 0; block < kBlocks; ++block) {
      const auto heads = [&] {
        return transpose(reshape(linear(x, kWidth, kWidth), {0, 0, kHeads, -1}), {0, 2, 1, 3});
      };
      x = normalize(add("Add", {attend({heads(), heads(), heads()}), x}));
      x = normalize(add("Add", {feed_forward(x), x}));
    }
    return finish({x});
  }

  /// Normalizes before each branch, as ViT does, and has one product for queries, keys and values.
  Model image_encoder() {
    const std::string patches =
        weighted("Conv", input("x", {2, 3, 16, 24}), {kWidth, 3, 8, 8}, {{"strides", Ints{8, 8}}});
    std::string x = concat({random_constant({2, 1, kWidth}), transpose(reshape(patches, {0, 0, -1}), {0, 2, 1})});
    x = add("Add", {x, random_constant({1, 7, kWidth})});
    for (int block = 0; block < kBlocks; ++block) {
      const std::string packed = reshape(linear(normalize(x), kWidth, 3 * kWidth), {0, 0, 3, kHeads, kHead});
      std::vector<std::string> parts =
          add_with_outputs("Split", {transpose(packed, {2, 0, 3, 1, 4}), integers({1, 1, 1})}, 3);
      for (std::string& part : parts) part = add("Squeeze", {part, integers({0})});
      x = add("Add", {x, attend(parts)});
      x = add("Add", {x, feed_forward(normalize(x))});
    }
    return finish({normalize(x)});
  }

 private:
  std::string linear(const std::string& x, Int in, Int out) {
    if (spelling_ != Spelling::Operator) {
      return add("Add", {random_constant({out}, -0.3F, 0.3F), add("MatMul", {feed(x), weights({in, out}, 1)})});
    }
    const std::string rows = weighted("Gemm", reshape(x, {-1, in}), {out, in}, {{"transB", Int{1}}});
    return add("Reshape", {rows, concat({add("Shape", {x}, {{"end", Int{2}}}), integers({out})}, 0)});
  }

  std::string normalize(const std::string& x) {
    const std::string gain = random_constant({kWidth}, 0.5F, 1);
    if (spelling_ == Spelling::Operator) return add("RMSNormalization", {x, gain});
    const std::string shift = random_constant({kWidth}, -0.2F, 0.2F);
    if (spelling_ != Spelling::Additive) return add("LayerNormalization", {x, gain, shift});
    const auto mean = [&](const std::string& y) { return add("ReduceMean", {y}, {{"axes", Ints{-1}}}); };
    const std::string centered = add("Sub", {x, mean(x)});
    const std::string deviation = add("Sqrt", {add("Add", {mean(add("Pow", {centered, scalar(2)})), scalar(1e-12F)})});
    return add("Add", {add("Mul", {add("Div", {centered, deviation}), gain}), shift});
  }

  std::string smooth(const std::string& x, Int width) {
    return smoothed_ ? add("Mul", {x, random_constant({width}, 0.3F, 1.5F)}) : x;
  }

  std::string feed_forward(const std::string& x) {
    const std::string y = linear(smooth(x, kWidth), kWidth, 2 * kWidth);
    const std::string gate =
        add("Add", {add("Erf", {add("Div", {y, scalar(std::numbers::sqrt2_v<float>)})}), scalar(1)});
    return linear(smooth(add("Mul", {add("Mul", {y, gate}), scalar(0.5F)}), 2 * kWidth), 2 * kWidth, kWidth);
  }

  /// The mask with a row for each query.
  std::string square_mask() {
    const std::string shape = add("Shape", {transpose(mask_, {0, 1, 3, 2})});
    return add("Cast", {add("Expand", {mask_, shape})}, to(DataType::Bool));
  }

  std::string attention_weights(const std::string& queries, const std::string& keys) {
    const auto product = [&](const std::string& a, const std::string& b) { return add("MatMul", {a, b}); };
    if (spelling_ == Spelling::Additive) {
      const std::string scores = add("Div", {product(queries, keys), scalar(4)});
      if (mask_.empty()) return add("Softmax", {scores});
      const std::string hidden = add("Sub", {scalar(1), add("Cast", {mask_}, to(DataType::Float32))});
      return add("Softmax", {add("Add", {scores, add("Mul", {hidden, scalar(kLowest)})})});
    }
    if (spelling_ == Spelling::Filled) {
      const std::string scores = product(add("Div", {queries, scalar(4)}), keys);
      if (mask_.empty()) return add("Softmax", {scores});
      const std::string hidden = add("Expand", {add("Equal", {mask_, integers({0})}), add("Shape", {scores})});
      return add("Softmax", {add("Where", {hidden, scalar(-1e9F), scores})});
    }
    std::string scores = product(add("Mul", {queries, scalar(0.5F)}), add("Mul", {keys, scalar(0.5F)}));
    if (!mask_.empty()) scores = add("Add", {scores, add("Where", {square_mask(), scalar(0), scalar(kMinusInfinity)})});
    const std::string shares = add("Softmax", {scores});
    return add("Where", {add("IsNaN", {shares}), scalar(0), shares});
  }

  std::string turned(const std::string& keys) {
    if (spelling_ != Spelling::Fused) return transpose(keys, {0, 1, 3, 2});
    const std::string rows = add("Slice", {add("Shape", {keys}), integers({2}), integers({4})});
    const std::string columns = transpose(add("Reshape", {keys, concat({integers({-1}), rows}, 0)}), {0, 2, 1});
    return add("Reshape", {columns, add("Gather", {add("Shape", {keys}), integers({0, 1, 3, 2})})});
  }

  /// `heads` are the queries, the keys and the values.
  std::string attend(std::vector<std::string> heads) {
    if (spelling_ == Spelling::Operator && !mask_.empty()) heads.push_back(square_mask());
    const std::string context = spelling_ == Spelling::Operator
                                    ? add("Attention", heads)
                                    : add("MatMul", {attention_weights(heads[0], turned(heads[1])), heads[2]});
    return linear(reshape(transpose(context, {0, 2, 1, 3}), {0, 0, -1}), kWidth, kWidth);
  }

  Spelling spelling_;
  std::string mask_;
  bool smoothed_ = false;
};

/// Sentences of the given lengths, padded to the first.
TensorMap sentences(const Ints& lengths) {
  const Shape shape{std::ssize(lengths), lengths[0]};
  Ints mask;
  for (const Int length : lengths) {
    for (Int i = 0; i < lengths[0]; ++i) mask.push_back(i < length ? 1 : 0);
  }
  return {{"ids", random_tensor(DataType::Int64, shape, 3, 0, kWords - 1)}, {"mask", Tensor::from(shape, mask)}};
}

template <typename Operation>
bool is_a(const Step& step) {
  return std::holds_alternative<Operation>(step.operation);
}

/// A letter for each step: Convolution, Attention, Normalization, MatrixProduct, Softmax, Gather, or e for the rest.
std::string outline(const Program& program) {
  std::string letters;
  for (const Step& step : program.steps) letters += std::string_view("CeeeSeGNMAeee").at(step.operation.index());
  return letters;
}

const EngineOptions kHalf{.float_precision = FloatPrecision::Fp16, .allow_fallback = false};

/// Compiles `model` for the mock in FP16, and expects the outputs of ONNX Runtime.
Program checked_program(const Model& model, const TensorMap& feed, double least_sqnr) {
  Mocked mocked(model, kHalf);
  expect_close(reference_outputs(model, feed), mocked.session.run(feed), least_sqnr);
  return mocked.device->programs.at(0);
}

TEST_P(OnDevice, RunsTransformers) {
  for (const Spelling spelling : kSpellings) {
    for (const Quantization quantization : {None, WeightedOnly}) {
      SCOPED_TRACE(
          formatted("spelling {}, quantization {}", static_cast<int>(spelling), static_cast<int>(quantization)));
      const Model text = Transformer(quantization, spelling).text_encoder();
      Session session = open(text);
      for (const Ints& lengths : {Ints{9, 4}, Ints{21}, Ints{1, 1, 1}}) {
        const TensorMap feed = sentences(lengths);
        expect_close(reference_outputs(text, feed), session.run(feed), least_sqnr(text));
      }
      check(Transformer(quantization, spelling).smoothed().image_encoder());
    }
  }
}

TEST(Compiler, MakesSevenStepsOfATransformerBlock) {
  for (const Spelling spelling : kSpellings) {
    SCOPED_TRACE(static_cast<int>(spelling));
    const Program text = checked_program(Transformer(WeightedOnly, spelling).text_encoder(), sentences({9, 4}), 27);
    std::string letters = outline(text);
    EXPECT_LE(std::ranges::count(letters, 'e'), 5) << letters;  // The positions, and the mask once.
    EXPECT_TRUE(letters.ends_with("ACNCCNCACNCCN")) << letters;
    std::erase(letters, 'e');
    EXPECT_EQ(letters, "GNCACNCCNCACNCCN");

    const Model image = Transformer(WeightedOnly, spelling).image_encoder();
    EXPECT_EQ(outline(checked_program(image, random_feed(image), 27)), "eCeeeNCACNCCNCACNCCN");
  }
}

TEST(Compiler, SmoothingCostsNoStep) {
  for (const Spelling spelling : kSpellings) {
    SCOPED_TRACE(static_cast<int>(spelling));
    const Model text = Transformer(WeightedOnly, spelling).smoothed().text_encoder();
    const Program program = checked_program(text, sentences({9, 4}), 27);
    EXPECT_TRUE(outline(program).ends_with("ACNCCNCACNCCN")) << outline(program);
    EXPECT_EQ(std::ranges::count_if(program.steps, [](const Step& step) { return !step.gains.empty(); }), 2 * kBlocks);
  }
}

TEST(Compiler, GainsAfterRelu6JoinTheScalesOnlyIfTheGridSaturatesFirst) {
  for (const float least : {0.1F, 2.0F}) {
    Net net(WeightedOnly);
    const std::string y =
        net.add("Clip", {net.layer(net.input("x", {1, 8, 6, 6}), 8, 16, 3), net.scalar(0), net.scalar(3)});
    const Model model =
        net.finish({net.layer(net.add("Mul", {y, net.random_constant({16, 1, 1}, least, 2 * least)}), 16, 8, 1)});
    const Program program = checked_program(model, random_feed(model), 27);
    const auto first = std::ranges::find_if(program.steps, is_a<Convolution>);
    EXPECT_TRUE(is_a<Convolution>(first[1])) << outline(program);
    EXPECT_EQ(first->gains.empty(), least > 1);
  }
}

/// The types in which a model's convolutions and attentions multiply when no precision is asked for.
std::string multiplied_types(const Model& model, FloatPrecision precision = FloatPrecision::Auto) {
  Mocked mocked(model, {.float_precision = precision, .allow_fallback = false});
  expect_close(reference_outputs(model, random_feed(model)), mocked.session.run(random_feed(model)), 27);
  std::string types;
  for (const Step& step : mocked.device->programs.at(0).steps) {
    if (is_a<Convolution>(step) || is_a<Attention>(step)) types += precision_name(step) + " ";
  }
  return types;
}

TEST(Compiler, MultipliesHalvesInAQuantizedModelOnlyWhereNothingCanOverflow) {
  const auto chain = [](Quantization quantization, float factor, bool attends = true) {
    Net net(quantization);
    const std::string x = net.input("x", {4, 16});
    const auto in_float = [&](const std::string& y) { return net.add("MatMul", {y, net.random_constant({16, 16})}); };
    const std::string first = net.add("Relu", {net.weighted("Gemm", x, {16, 16}, {{"transB", Int{1}}})});
    const std::string scores = attends ? net.add("MatMul", {x, net.transpose(x, {1, 0})}) : net.add("Neg", {x});
    return net.finish({in_float(net.add("Mul", {first, net.scalar(factor)})), in_float(x), scores});
  };
  EXPECT_EQ(multiplied_types(chain(WeightedOnly, 2)), "int8 fp16 fp32 ");
  EXPECT_EQ(multiplied_types(chain(WeightedOnly, 2), FloatPrecision::Fp32), "int8 fp32 fp32 ");
  EXPECT_EQ(multiplied_types(chain(WeightedOnly, 1e6F)), "int8 fp32 fp32 ");
  EXPECT_EQ(multiplied_types(chain(WeightedOnly, 1e-6F)), "int8 fp32 fp32 ");
  EXPECT_EQ(multiplied_types(chain(WeightedOnly, 2, false)), "int8 fp16 fp32 ");
  EXPECT_EQ(multiplied_types(chain(None, 2)), "fp32 fp32 fp32 ");
  for (const Spelling spelling : kSpellings) {
    EXPECT_EQ(multiplied_types(Transformer(WeightedOnly, spelling).image_encoder()),
              "int8 int8 fp16 int8 int8 int8 int8 fp16 int8 int8 int8 ");
  }
}

TEST(Compiler, MultipliesHalvesAsCalibrationSays) {
  Net net(WeightedOnly);
  const std::string x = net.input("x", {1, 8, 5, 5});
  Model model = net.finish({net.conv(x, {8, 8, 3, 3}), net.conv(net.layer(x, 8, 8, 1), {8, 8, 1, 1})});
  EXPECT_EQ(multiplied_types(model), "fp32 int8 fp16 ");
  const GraphIndex index(model.graph);
  for (const int i : {0, 1})
    set_fp16_verdict(model, model.graph.nodes[index.producer(model.graph.outputs[i].name)].name, i == 0);
  EXPECT_EQ(multiplied_types(model), "fp16 int8 fp32 ");
  EXPECT_EQ(multiplied_types(model, FloatPrecision::Fp32), "fp32 int8 fp32 ");
}

TEST(Compiler, GivesAttentionOneBroadcastMaskAndAnInt8Output) {
  for (const Spelling spelling : kSpellings) {
    SCOPED_TRACE(static_cast<int>(spelling));
    const Program program = checked_program(Transformer(WeightedOnly, spelling).text_encoder(), sentences({9, 4}), 27);
    std::set<int> masks;
    for (const Step& step : program.steps) {
      if (!is_a<Attention>(step)) continue;
      const Operand& mask = step.inputs.at(3);
      masks.insert(mask.buffer);
      EXPECT_EQ(mask.type, DataType::Float32);
      EXPECT_EQ(mask.strides, (Shape{9, 0, 0, 1}));
      EXPECT_EQ(step.inputs[0].type, DataType::Float16);
      EXPECT_EQ(step.outputs[0].type, DataType::Int8);
    }
    EXPECT_EQ(masks.size(), 1U);
  }
}

TEST(Compiler, NamesTheNodesThatATransformersStepsReplace) {
  const Model model = Transformer(WeightedOnly, Spelling::Additive).image_encoder();
  std::set<std::string> named;
  for (const LayerReport& layer : Mocked(model, kHalf).layers()) named.insert(layer.nodes.begin(), layer.nodes.end());
  for (const Node& node : model.graph.nodes) EXPECT_TRUE(named.contains(node.name)) << node.name;
}

/// With or without the Attention step, a sentence of nothing but padding gets what its spelling says.
TEST(Compiler, KeepsTheMeaningOfRowsThatAreAllMasked) {
  for (const Spelling spelling : {Spelling::Additive, Spelling::Fused}) {
    for (const bool refuses : {false, true}) {
      const Model model = Transformer(None, spelling).text_encoder();
      Mocked mocked(model, kHalf);
      if (refuses) mocked.device->refuses = is_a<Attention>;
      const TensorMap feed = sentences({5, 0});
      expect_close(reference_outputs(model, feed), mocked.session.run(feed), 48);
      EXPECT_EQ(std::ranges::count(outline(mocked.device->programs.at(0)), 'M'), refuses ? 2 * kBlocks : 0);
    }
  }
}

TEST(Compiler, LeavesWhatOnlyResemblesAttentionOrNormalization) {
  using Middle = std::function<std::string(Net&, const std::string&)>;
  const std::vector<Middle> middles{
      [](Net& net, const std::string& x) { return net.add("Softmax", {x}, {{"axis", Int{1}}}); },
      [](Net& net, const std::string& x) { return net.add("Softmax", {net.feed(x)}); },
      [](Net& net, const std::string& x) { return net.feed(net.add("Softmax", {x})); },
      [](Net& net, const std::string& x) { return net.add("Softmax", {net.add("Mul", {x, net.scalar(-1)})}); },
      [](Net& net, const std::string& x) {
        return net.add("Softmax", {net.add("Where", {net.add("Less", {x, net.scalar(1)}), net.scalar(-2), x})});
      },
      [](Net& net, const std::string& x) {  // The mean of one axis and the variance of another.
        const std::string centered = net.add("Sub", {x, net.add("ReduceMean", {x}, {{"axes", Ints{1}}})});
        const std::string variance = net.add("ReduceMean", {net.add("Mul", {centered, centered})}, {{"axes", Ints{2}}});
        return net.add("Div", {x, net.add("Sqrt", {net.add("Add", {variance, net.scalar(0.1F)})})});
      },
  };
  for (const Middle& middle : middles) {
    Net net(WeightedOnly);
    const std::string scores = net.add("MatMul", {net.input("q", {2, 5, 8}), net.input("k", {2, 8, 5})});
    const Model model = net.finish({net.add("MatMul", {middle(net, scores), net.input("v", {2, 5, 8})})});
    Mocked mocked(model);
    expect_close(reference_outputs(model, random_feed(model)), mocked.session.run(random_feed(model)), 100);
    EXPECT_EQ(outline(mocked.device->programs.at(0)).find_first_of("AN"), std::string::npos);
  }
}

TEST_P(OnDevice, SharesTheMaskOfAnImagesWindowsAmongTheImages) {
  Net net(None);
  const std::string q = net.input("q", {6, 4, 5, 16});
  const std::string scores = net.add("MatMul", {q, net.transpose(q, {0, 1, 3, 2})});
  const std::string masked =
      net.add("Add", {net.reshape(scores, {2, 3, 4, 5, 5}), net.random_constant({1, 3, 1, 5, 5}, -4, 4)});
  const Model model = net.finish({net.add("MatMul", {net.add("Softmax", {net.reshape(masked, {6, 4, 5, 5})}), q})});
  check(model);
  const Program program = checked_program(model, random_feed(model), 48);
  const auto attention = std::ranges::find_if(
      program.steps, [](const Step& step) { return std::holds_alternative<Attention>(step.operation); });
  ASSERT_NE(attention, program.steps.end());
  EXPECT_EQ(attention->inputs.at(3).shape, (Shape{3, 4, 5, 5}));
}

TEST_P(OnDevice, RunsOtherFormsOfAttention) {
  Net net(None, 23);
  const std::string q = net.input("q", {2, 4, 5, 8});
  const std::string k = net.input("k", {2, 2, 7, 8});
  const std::string tokens = net.input("tokens", {2, 6, 24});
  const std::string turned = net.transpose(tokens, {0, 2, 1});
  const std::string shared =
      net.add("Softmax", {net.add("Mul", {net.add("MatMul", {tokens, turned}), net.scalar(0.1F)})});
  // Windows, with a bias for each head and one for each window.
  const std::string biased =
      net.add("Add", {net.add("MatMul", {q, net.transpose(q, {0, 1, 3, 2})}), net.random_constant({4, 5, 5})});
  const std::string windows = net.add("Add", {net.reshape(biased, {1, 2, 4, 5, 5}), net.random_constant({2, 1, 5, 5})});
  const std::string scaled = net.add("Mul", {net.reshape(windows, {2, 4, 5, 5}), net.scalar(0.2F)});
  check(net.finish({
      net.add("Attention", {q, k, net.add("Neg", {k}), net.random_constant({5, 7})}, {{"scale", 0.2F}}),
      net.add("Attention", {tokens, tokens, tokens},
              {{"q_num_heads", Int{3}}, {"kv_num_heads", Int{3}}, {"is_causal", Int{1}}}),
      net.add("MatMul", {shared, tokens}),
      shared,
      net.add("MatMul", {net.add("Softmax", {scaled}), q}),
      net.add("MatMul", {net.input("deep", {3, 1, 1, 2, 5}), q}),
      net.add("MatMul", {net.random_constant({3, 6}), tokens}),
  }));
}

TEST(Compiler, RecognizesNormalizationAlongChannelsAndByReciprocals) {
  Net net(None);
  const std::string x = net.input("x", {2, 6, 3, 5});
  const auto variance = [&](const std::string& y, Int axis) {
    return net.add("Add", {net.scalar(0.01F), net.add("ReduceMean", {net.add("Mul", {y, y})}, {{"axes", Ints{axis}}})});
  };
  const auto centered = [&] { return net.add("Sub", {x, net.add("ReduceMean", {x}, {{"axes", Ints{1}}})}); };
  const std::string channels =
      net.add("Mul", {net.add("Pow", {variance(centered(), 1), net.scalar(-0.5F)}), centered()});
  const std::string rows = net.add("Mul", {x, net.add("Reciprocal", {net.add("Sqrt", {variance(x, 3)})})});
  const Model model = net.finish({net.add("Mul", {net.random_constant({6, 1, 1}), channels}),
                                  net.add("Mul", {net.random_constant({3, 1}), rows})});
  const Program program = checked_program(model, random_feed(model), 60);
  EXPECT_EQ(std::ranges::count_if(program.steps, is_a<Normalization>), 2);
  EXPECT_EQ(std::ranges::count_if(program.steps, is_a<Reduction>), 0);
}

TEST_P(OnDevice, ComparesAndChooses) {
  Net net(None);
  const std::string x = net.input("x", {3, 4});
  const std::string counts = net.input("counts", {3, 4}, DataType::Int64);
  const std::string flags = net.input("flags", {4}, DataType::Bool);
  const std::string many = net.add("GreaterOrEqual", {counts, net.integers({2})});
  const std::string pairs = net.constant(Tensor::from<Int>({3, 2}, {2, 0, -1, 3, 0, -2}));
  const Model model = net.finish(
      {net.add("Where", {net.add("Or", {many, net.add("Not", {flags})}), x, net.add("Neg", {x})}),
       net.add("And",
               {net.add("LessOrEqual", {x, net.scalar(0.5F)}), net.add("Greater", {counts, net.integers({-1})})}),
       net.add("Cast", {net.add("GatherND", {net.add("Cast", {many}, to(DataType::Int64)), pairs})},
               to(DataType::Float32)),
       net.add("Cast", {net.transpose(counts, {1, 0})}, to(DataType::Float32)),
       net.add("Gather", {x, net.reshape(net.input("rows", {4}, DataType::Int32), {2, 2})})},
      DataType::Unknown);
  TensorMap feed = random_feed(model);
  feed["counts"] = Tensor::from<Int>({3, 4}, {0, 1, 2, 3, -1, 100001, 2, 1, 0, Int{1} << 40, -7, 2});
  feed["rows"] = Tensor::from<std::int32_t>({4}, {2, -3, 0, 1});
  feed["flags"] = cast(Tensor::from<Int>({4}, {1, 0, 1, 1}), DataType::Bool);
  expect_close(reference_outputs(model, feed), open(model).run(feed), least_sqnr(model));
}

TEST_P(OnDevice, KeepsIntegersExact) {
  using Use = std::function<std::string(Net&, const std::string&)>;
  constexpr Int kOdd = (Int{1} << 40) + 1;
  const std::vector<Use> uses{
      [](Net& /*net*/, const std::string& x) { return x; },
      [](Net& net, const std::string& x) { return net.add("Equal", {x, net.integers({kOdd})}); },
      [](Net& net, const std::string& x) { return net.add("Equal", {x, net.transpose(x, {1, 0})}); },
      [](Net& net, const std::string& x) {
        return net.add("Cast", {net.add("Cast", {x}, to(DataType::Int32))}, to(DataType::Float32));
      },
      [](Net& net, const std::string& x) { return net.add("Sub", {x, net.integers({kOdd})}); },
  };
  for (const Use& use : uses) {
    Net net(None);
    const std::string x =
        net.add("Slice", {net.input("x", {3, 2}, DataType::Int64), net.integers({1}), net.integers({3})});
    const Model model = net.finish({use(net, x)}, DataType::Unknown);
    const TensorMap feed{{"x", Tensor::from<Int>({3, 2}, {0, 0, kOdd, kOdd + 1, kOdd - 1, 5})}};
    const TensorMap actual = open(model).run(feed);
    EXPECT_EQ(to_integers(actual.begin()->second), to_integers(reference_outputs(model, feed).begin()->second));
  }
}

}  // namespace
}  // namespace octile::testing
