#include "graph/simplify.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "core/files.h"
#include "core/tensors.h"
#include "engine/ort/ort_session.h"
#include "graph/onnx_io.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

using ::testing::IsSubstring;

struct Rewrite {
  const char* name;
  const char* result;  ///< The operators that remain.
  std::string text;
};

/// From an image x to y, with 3x3 weights w, and per-channel constants wb, v (both flat) and vc (broadcasting).
std::string image_model(const std::string& body, const std::string& outputs = "float[?,?,?,?] y") {
  return "(float[N,4,6,6] x, float[4,4,3,3] w, float[4] wb, float[4] v, float[4,1,1] vc) => (" + outputs + ") " + body;
}

/// From a channels-last image x to y.
std::string nhwc_model(const std::string& body, const std::string& output = "float[?,?,?,?] y") {
  return "(float[N,6,5,4] x, float[4,4,1,1] w, float[4] v) => (" + output + R"()
      <int64[8] pads = {0,1,0,0,0,2,1,0}, float step = {0.25}, int8 zero = {3}, int8[4] zeros = {0, 1, 2, 3}> {
      in = Transpose<perm = [0,3,1,2]>(x)  c = Conv(in, w)  t = Transpose<perm = [0,2,3,1]>(c) )" +
         body + "}";
}

const std::vector<Rewrite> kRewrites{
    {"BatchNormIntoConv", "Conv",
     image_model("{ c = Conv(x, w, wb)  y = BatchNormalization<epsilon = 0.1>(c, v, wb, wb, v) }")},
    {"ChainIntoConv", "Conv",
     image_model("<float k = {3}> { c = Conv(x, w)  d = Mul(vc, c)  e = Sub(k, d)  f = Div(e, vc)  g = Sub(f, vc)  y = "
                 "Add(g, k) }")},
    {"BatchNormIntoGroupedConvTranspose", "ConvTranspose",
     "(float[N,4,3,3] x, float[4,3,2,2] w, float[6] v) => (float[N,6,4,4] y) { c = ConvTranspose<group = 2>(x, w)  y = "
     "BatchNormalization(c, v, v, v, v) }"},
    {"ScaleIntoSquareConvTranspose", "ConvTranspose", image_model("{ c = ConvTranspose(x, w, wb)  y = Mul(c, vc) }")},
    {"BatchNormIntoGemms", "Gemm Gemm", R"((float[N,4] x, float[4,4] w, float[1,4] wb, float[4] v) => (float[N,4] y) {
        a = Gemm<alpha = 2.0, beta = 0.5>(x, w, wb)  b = BatchNormalization(a, v, v, v, v)
        c = Gemm<transB = 1>(b, w)  y = Mul(c, v) })"},
    {"MatMulAndBiasBecomeGemm", "Gemm",
     "(float[N,4] x, float[4,3] w, float[3] v) => (float[N,3] y) { a = MatMul(x, w)  y = Add(v, a) }"},
    {"BatchedMatMulTakesOnlyAScale", "MatMul Add",
     "(float[N,5,4] x, float[4,3] w, float[3] v) => (float[N,5,3] y) { a = MatMul(x, w)  b = Mul(a, v)  y = Add(b, v) "
     "}"},
    {"BatchNormAcrossAMatMulsRowsStays", "MatMul BatchNormalization",
     "(float[N,4,4] x, float[4,4] w, float[4] v) => (float[N,4,4] y) { a = MatMul(x, w)  y = BatchNormalization(a, v, "
     "v, v, v) }"},
    {"ScaleAlongTheWidthStays", "Conv Mul", image_model("{ c = Conv(x, w)  y = Mul(c, v) }")},
    {"DivisionByTheLayerStays", "Conv Div", image_model("{ c = Conv(x, w)  y = Div(vc, c) }")},
    {"ResultWithTwoReadersStays", "Conv Mul Add", image_model("{ c = Conv(x, w)  d = Mul(c, vc)  y = Add(c, d) }")},
    {"ResultThatIsAnOutputStays", "Conv Mul",
     image_model("{ c = Conv(x, w)  y = Mul(c, vc) }", "float[N,4,4,4] y, float[N,4,4,4] c")},
    {"SharedWeightsAreCopied", "Conv Conv Conv Sum",
     image_model(R"({ w2 = Identity(w)  a = Conv(x, w, wb)  b = Conv(x, w2, wb)
        c = Conv(x, w, wb)  d = Mul(a, vc)  e = BatchNormalization(b, v, v, wb, v)  y = Sum(d, e, c) })")},
    {"PadIntoConv", "Conv",
     image_model("<int64[8] p = {0,0,1,2,0,0,3,0}> { a = Pad(x, p)  y = Conv<pads = [1,0,0,1]>(a, w) }")},
    {"PadIntoValidConv", "Conv",
     image_model(R"(<int64[8] p = {0,0,1,2,0,0,3,0}> { a = Pad(x, p)  y = Conv<auto_pad = "VALID">(a, w) })")},
    {"PadsThatAConvCannotDoStay", "Pad Conv Pad Conv Pad Conv Pad Conv",
     image_model(R"(<int64[8] p = {0,0,1,1,0,0,1,1}, int64[8] crop = {0,0,-1,0,0,0,0,0}, float one = {1}> {
        a = Pad(x, p, one)  b = Conv(a, w)  c = Pad<mode = "edge">(b, p)  d = Conv(c, w)
        e = Pad(d, p)  f = Conv<auto_pad = "SAME_UPPER">(e, w)  g = Pad(f, crop)  y = Conv(g, w) })")},
    {"PadIntoPools", "AveragePool Pad MaxPool Relu MaxPool", image_model(R"(<int64[8] p = {0,0,1,1,0,0,1,1}> {
        a = Pad(x, p)  b = AveragePool<kernel_shape = [3,3]>(a)  c = Pad(b, p)  d = MaxPool<kernel_shape = [2,2]>(c)
        e = Relu(d)  f = Pad(e, p)  y = MaxPool<kernel_shape = [3,3], strides = [2,2]>(f) })")},
    {"IdentitiesGo", "Relu",
     image_model(R"(<float one = {1}, float none = {0}> { a = Identity(x)  b, mask = Dropout(a)  c = Relu(b)
        d = Cast<to = 1>(c)  e = Mul(d, one)  f = Add(e, none)  g = Concat<axis = 1>(f)  unused = Neg(g)  y = Identity(g) })")},
    {"IdentitiesBetweenOutputsStay", "Relu Identity Identity",
     image_model("{ a = Relu(x)  y = Identity(a)  z = Identity(a)  copy = Identity(x) }",
                 "float[N,4,6,6] y, float[N,4,6,6] z, float[N,4,6,6] copy")},
    {"ReversingSliceStays", "Slice", R"((float[3] x) => (float[3] y)
        <int64[1] back = {-1}, int64[1] end = {-9}, int64[1] zero = {0}> { y = Slice(x, back, end, zero, back) })"},
    {"ConstantsFold", "Conv",
     image_model(R"({ half = Cast<to = 10>(w)  a = CastLike(half, x)  b = Transpose<perm = [1,0,3,2]>(a)
        c = Tanh(b)  y = Conv(x, c) })")},
    {"ConstantOutput", "", image_model("{ y = Neg(w) }")},
    {"HugeConstantStaysComputed", "ConstantOfShape ReduceMax Add",
     image_model("<int64[2] big = {1000, 1000}> { a = ConstantOfShape(big)  b = ReduceMax(a)  y = Add(x, b) }")},
    {"FixedDimensionOfADynamicShapeFolds", "Reshape", image_model(R"(<int64[1] one = {1}, int64[3] rest = {-1, 4, 9}> {
        s = Shape(x)  channels = Gather(s, one)  target = Concat<axis = 0>(rest, channels)  y = Reshape(x, target) })")},
    {"TrainedQuantizationKeepsItsDequantize", "DequantizeLinear MatMul",
     R"((float[N,4] x, float[3,4] w) => (float[N,3] y) <float[3] s = {0.01, 0.02, 0.03}, int8[3] z = {0, 0, 0}> {
        q = QuantizeLinear<axis = 0>(w, s, z)  d = DequantizeLinear<axis = 0>(q, s, z)  t = Transpose(d)  y = MatMul(x, t) })"},
    {"ReshapeOfQuantizedWeights", "DequantizeLinear Conv",
     R"((float[N,4,5] x, int8[3,4] w, float[3] v) => (float[N,3,5] y)
        <int64[1] last = {2}> { d = DequantizeLinear<axis = 0>(w, v)  u = Unsqueeze(d, last)  y = Conv(x, u) })"},
    {"TransposesCancelAcrossLayers", "Transpose Conv Relu Conv Add Concat Softmax", nhwc_model(R"(
        a = Add(t, v)  b = Relu(a)  d = Transpose<perm = [0,3,1,2]>(b)  e = Conv(d, w)  f = Transpose<perm = [0,2,3,1]>(e)
        g = Add(f, b)  h = Concat<axis = -1>(g, b)  i = Softmax(h)  y = Transpose<perm = [0,3,1,2]>(i))")},
    {"TransposesCancelAcrossQuantization",
     "Transpose Conv QuantizeLinear DequantizeLinear Pad Split QuantizeLinear DequantizeLinear",
     nhwc_model(
         R"(a = QuantizeLinear<axis = 3>(t, v, zeros)  b = DequantizeLinear<axis = 3>(a, v, zeros)  d = Pad(b, pads)
        e, f = Split<axis = 2>(d)  g = QuantizeLinear(f, step, zero)  h = DequantizeLinear(g, step, zero)
        y = Transpose<perm = [0,3,1,2]>(h))")},
    {"TransposeEndsInAMean", "Transpose Conv Relu ReduceMean",
     nhwc_model("a = Relu(t)  y = ReduceMean<axes = [1,2], keepdims = 0>(a)", "float[N,4] y")},
    {"TransposeSurvivesAPartialReduction", "Transpose Conv ReduceMax Transpose",
     nhwc_model("a = ReduceMax<axes = [1], keepdims = 0>(t)  y = Transpose<perm = [1,0,2]>(a)", "float[?,?,?] y")},
    {"LastTransposeStaysWhereItIs", "Transpose Conv Transpose Relu", nhwc_model("y = Relu(t)")},
    {"IfOnAConstantIsInlined", "Conv", image_model(R"(<bool no = {0}> { yes = Not(no)  c = If(yes) <
        then_branch = a () => (float[N,4,4,4] t) { t = Conv(x, w) }, else_branch = b () => (float[N,4,6,6] t) { t = Relu(x) }>
        y = Mul(c, vc) })")},
    {"LoopKeepsWhatItCaptures", "Relu Loop", R"((float[N,4] x, float[4,4] w) => (float[N,4] y) <int64 n = {3}> {
        a = Relu(x)  b = Identity(a)  u = Transpose(w)
        y = Loop(n, , x) <body = step (int64 i, bool go, float[N,4] h) => (bool on, float[N,4] next) {
          on = Identity(go)  m = MatMul(h, u)  next = Add(m, b) }> })"},
};

class Simplify : public ::testing::TestWithParam<Rewrite> {};

TEST_P(Simplify, KeepsTheResultsAtEveryBatchSize) {
  const ScratchFolder folder;
  const std::string bytes = onnx_from_text(GetParam().text);
  const Model original = model_from_bytes(bytes);
  const std::string before = serialize_model(original);
  Model model = original;
  simplify(model, evaluate_constants);
  EXPECT_EQ(operators_of(model), GetParam().result);
  EXPECT_EQ(serialize_model(original), before) << "a constant that the copy shares was changed";
  save_model(model, folder / "simple.onnx");
  EXPECT_EQ(checker_complaint(folder / "simple.onnx"), "");
  for (const std::int64_t batch : {1, 3}) {
    const TensorMap feed = random_feed(model.graph, batch);
    EXPECT_TRUE(outputs_match(run_in_stock_runtime(bytes, feed), run_in_stock_runtime(serialize_model(model), feed)));
  }
}

INSTANTIATE_TEST_SUITE_P(Rewrites, Simplify, ::testing::ValuesIn(kRewrites),
                         [](const auto& test) { return test.param.name; });

Model simplified(const std::string& text, const SimplifyOptions& options = {}) {
  Model model = model_from_text(text);
  simplify(model, evaluate_constants, options);
  return model;
}

TEST(SimplifyModel, ListsFoldedNodesAndCanKeepBatchNorm) {
  const std::string text = image_model(R"(<int64[8] p = {0,0,1,1,0,0,1,1}> { [pad] a = Pad(x, p)  [conv] b = Conv(a, w)
      [norm] c = BatchNormalization(b, v, v, v, v)  [drop] y = Dropout(c) })");
  const Node conv = simplified(text).graph.nodes.at(0);
  EXPECT_EQ(conv.name, "conv");
  EXPECT_TRUE(std::ranges::is_permutation(conv.absorbed, std::vector<std::string>{"pad", "norm", "drop"}));
  EXPECT_EQ(operators_of(simplified(text, {.fold_batch_norm = false})), "Conv BatchNormalization");
}

TEST(SimplifyModel, KeepsHalfPrecisionAndDoesNotOverflowIt) {
  const std::string start = "(float16[N,4] x, float16[4,4] v) => (float16[N,4] y) <float k = {";
  const std::string end = "}> { a = MatMul(x, v)  half = Cast<to = 10>(k)  y = Mul(a, half) }";
  const Model model = simplified(start + "2" + end);
  EXPECT_EQ(operators_of(model), "MatMul");
  const TensorMap feed = random_feed(model.graph);
  EXPECT_TRUE(
      outputs_match(run_in_stock_runtime(onnx_from_text(start + "2" + end), feed), OrtSession(model).run(feed), 5e-3));
  EXPECT_EQ(operators_of(simplified(start + "60000" + end)), "MatMul Mul");
}

TEST(SimplifyModel, LeavesRandomUnknownAndFailingNodes) {
  EXPECT_EQ(operators_of(simplified(R"((float[2] x, float[2] w) => (float[2] y) <int64[2] beyond = {0, 9}> {
      a = RandomNormalLike(w)  b = private.Mystery(w)  c = Gather(w, beyond)  d = Neg(w)  y = Sum(x, a, b, c, d) })")),
            "RandomNormalLike Mystery Gather Sum");
}

TEST(Specialize, FoldsShapeArithmeticWithoutTheEvaluator) {
  const std::string bytes = onnx_from_text(R"((float[N,T,12] x) => (float[?,?,?,?] y)
      <int64 one = {1}, int64 two = {2}, int64[1] zero = {0}, int64[2] rest = {-1, 2}, int64[1] first = {1}> {
      s = Shape(x)  length = Gather(s, one)  twice = Mul(length, two)  list = Unsqueeze(twice, zero)
      batch = Slice(s, zero, first)  target = Concat<axis = 0>(batch, list, rest)  y = Reshape(x, target) })");
  Model model = model_from_bytes(bytes);
  const TensorMap feed = random_feed(model.graph, 5);
  specialize(model, shapes_of(feed),
             [](const Model&) -> TensorMap { throw std::logic_error("the evaluator was called"); });
  EXPECT_EQ(operators_of(model), "Reshape");
  EXPECT_EQ(model.graph.outputs[0].shape, (Shape{5, 10, 3, 2}));
  EXPECT_TRUE(outputs_match(run_in_stock_runtime(bytes, feed), OrtSession(model).run(feed)));
}

TEST(Specialize, FoldsShapesThatPassThroughFloatsAndRanges) {
  Model model =
      model_from_text(R"((float[1,T] x) => (float[1,?] y) <int64 zero = {0}, int64 one = {1}, float share = {0.6}> {
      s = Shape(x)  length = Gather(s, one)  real = Cast<to = 1>(length)  part = Mul(real, share)  low = Floor(part)
      count = Cast<to = 7>(low)  positions = Range(zero, count, one)  y = Gather<axis = 1>(x, positions) })");
  specialize(model, {{"x", {1, 9}}}, evaluate_constants);
  EXPECT_EQ(operators_of(model), "Gather");
  EXPECT_EQ(model.graph.outputs[0].shape, (Shape{1, 5}));
}

TEST(Specialize, InlinesAnIfOnAShape) {
  const Model dynamic = simplified(R"((float[N,2] x) => (float[N,2] y) <int64 zero = {0}, int64 one = {1}> {
      s = Shape(x)  batch = Gather(s, zero)  single = Equal(batch, one)
      y = If(single) <then_branch = a () => (float[N,2] t) { t = Relu(x) }, else_branch = b () => (float[N,2] t) { t = Neg(x) }> })");
  EXPECT_EQ(operators_of(dynamic), "Shape Gather Equal If");
  for (const auto& [batch, remaining] : {std::pair{1, "Relu"}, std::pair{2, "Neg"}}) {
    Model model = dynamic;
    specialize(model, {{"x", {batch, 2}}}, evaluate_constants);
    EXPECT_EQ(operators_of(model), remaining);
  }
}

TEST(Specialize, LeavesDataDependentShapesDynamic) {
  Model model = model_from_text("(float[N] x) => (int64[1,7] y) { y = NonZero(x) }");
  specialize(model, {{"x", {9}}}, evaluate_constants);
  EXPECT_EQ(model.graph.outputs[0].shape, (Shape{1, -1}));
}

TEST(Specialize, NamesWhatCannotTakeAShape) {
  const Model model =
      model_from_text("(float[N,6] x) => (float[1,2,3] y) <int64[3] s = {1, 2, 3}> { [view] y = Reshape(x, s) }");
  const auto error_for = [&](const Shape& shape) {
    Model copy = model;
    return error_of([&] { specialize(copy, {{"x", shape}}, evaluate_constants); });
  };
  EXPECT_EQ(error_for({1, 6}), "(no error)");
  EXPECT_PRED_FORMAT2(IsSubstring, "x:8x6: node 'view' (Reshape)", error_for({8, 6}));
  EXPECT_PRED_FORMAT2(IsSubstring, "input 'x' has the shape ?x6, not 1x5", error_for({1, 5}));
}

TEST(CutAtOutputs, DropsWhatIsNoLongerNeeded) {
  Model model = model_from_text(
      "(float[N,2] x, float[2] z) => (float[N,2] y) { [first] a = Relu(x)  y = private.Mystery(a, z) }");
  EXPECT_PRED_FORMAT2(IsSubstring, "output is 'a'", error_of([&] { cut_at_outputs(model, {"first"}); }));
  cut_at_outputs(model, {"a"});
  EXPECT_EQ(operators_of(model), "Relu");
  EXPECT_EQ(model.graph.inputs.size(), 1U);
  EXPECT_EQ(model.graph.outputs.at(0).shape, (Shape{-1, 2}));
}

class RealModel : public ::testing::TestWithParam<const char*> {};

TEST_P(RealModel, SimplifiesAndSpecializesToTheSameResults) {
  const std::filesystem::path file = external_data_folder() / "models" / GetParam() / "model.onnx";
  if (!std::filesystem::exists(file)) GTEST_SKIP() << file << " is absent";
  Model model = load_model(file);
  TensorMap feed = random_feed(model.graph, 1);
  if (feed.contains("sr")) {
    feed["sr"] = Tensor::from<std::int64_t>({}, {16000});
    feed["input"] = random_tensor(DataType::Float32, {1, 576}, 1);
  }
  if (contains(GetParam(), "ppocr")) feed.begin()->second = random_tensor(DataType::Float32, {2, 3, 32, 80}, 1);
  const TensorMap expected = run_in_stock_runtime(std::string(map_file(file, "model").text()), feed);

  simplify(model, evaluate_constants);
  EXPECT_FALSE(contains(operators_of(model), "BatchNormalization"));
  const ScratchFolder folder;
  save_model(model, folder / "simple.onnx");
  EXPECT_EQ(checker_complaint(folder / "simple.onnx"), "");
  EXPECT_TRUE(outputs_match(expected, run_in_stock_runtime(serialize_model(model), feed), 1e-4));

  specialize(model, shapes_of(feed), evaluate_constants);
  for (const TensorSpec* spec : model.graph.specs.values()) EXPECT_TRUE(is_static(*spec)) << spec->name;
  EXPECT_TRUE(outputs_match(expected, OrtSession(model, {.threads = 1}).run(feed), 1e-4));
}

INSTANTIATE_TEST_SUITE_P(Exports, RealModel,
                         ::testing::Values("espcn_x3", "fastestdet", "kws_dscnn_qdq", "mnist_cntk", "ppocr_rec_en",
                                           "resnet8_cifar10", "silero_vad_16k", "ultraface_rfb320"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace octile::testing
