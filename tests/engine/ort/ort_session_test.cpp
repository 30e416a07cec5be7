#include "engine/ort/ort_session.h"

#include <gtest/gtest.h>

#include <thread>

#include "core/error.h"
#include "engine/ort/preparation.h"
#include "graph/simplify.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

using ::testing::IsSubstring;

constexpr const char* kCustom = R"((float[1,2,4,4] x, float[2,2,1,1] w) => (float[1,2,4,4] y) {
    a = Conv(x, w)  [mine] b = private.Twice(a)  y = Conv(b, w) })";

TEST(OrtSession, OutputsOutliveTheSessionTheModelAndTheFeed) {
  const std::string bytes = onnx_from_text(
      "(float[N,64] x, float[64,64] w) => (float[N,64] y, float[N,64] x, float[64,64] w) { y = MatMul(x, w) }");
  const TensorMap feed = random_feed(model_from_bytes(bytes).graph);
  Tensor scratch = feed.at("x").clone();
  const TensorMap outputs = OrtSession(model_from_bytes(bytes)).run({{"x", scratch}, {"ignored", scratch}});
  std::ranges::fill(scratch.values<float>(), 0.0F);
  EXPECT_TRUE(outputs_match(run_in_stock_runtime(bytes, feed), outputs));
}

TEST(OrtSession, RunsAHugeModelInPartsWithTheSameResults) {
  std::string nodes = "t0 = Neg(x)  early = Mul(t0, w)  ";
  constexpr int kLength = 4200;
  for (int i = 0; i < kLength; ++i) {
    nodes += formatted("t{} = {}(t{}, {})  ", i + 1, i % 2 == 0 ? "Add" : "Sub", i,
                       i % 7 == 0   ? "t0"
                       : i % 2 == 0 ? "x"
                                    : "w");
    if (i == 250) nodes += "list = SequenceConstruct(t250)  ";  // No cut can carry it.
    if (i == 300) nodes += "held = ConcatFromSequence<axis = 0>(list)  ";
  }
  const std::string bytes =
      onnx_from_text("(float[N,4] x, float[4] w) => (float[N,4] y, float[N,4] early, float[N,4] x) { " + nodes +
                     formatted("y = Sum(t{}, held, early) }}", kLength));
  const Model model = model_from_bytes(bytes);
  const std::vector<Model> parts = parts_if_large(model);
  ASSERT_EQ(parts.size(), 17);
  EXPECT_EQ(parts[0].graph.nodes.back().op, "ConcatFromSequence");
  const TensorMap feed = random_feed(model.graph);
  EXPECT_TRUE(outputs_match(run_in_stock_runtime(bytes, feed), OrtSession(model).run(feed)));
}

TEST(OrtSession, TakesAndGivesAnyTypeAndEmptyTensors) {
  const std::string bytes =
      onnx_from_text(R"((string[2] text, bool[2] flags, float16[2] half, int64[0] none, double[2] real)
      => (string[2] picked, int64[1,?] found, int64[0] empty, double[2] sum) <string[2] other = {"a", "b"}> {
      picked = Where(flags, text, other)  found = NonZero(flags)  empty = Neg(none)  wide = Cast<to = 11>(half)
      sum = Add(wide, real) })");
  Tensor text(DataType::String, {2});
  static_cast<std::string*>(text.data())[1] = "longer than a string holds in place";
  const TensorMap feed{{"text", text.clone()},
                       {"flags", random_tensor(DataType::Bool, {2}, 1, 1, 1)},
                       {"half", random_tensor(DataType::Float16, {2}, 2)},
                       {"none", Tensor(DataType::Int64, {0})},
                       {"real", random_tensor(DataType::Float64, {2}, 3)}};
  const TensorMap outputs = OrtSession(model_from_bytes(bytes)).run(feed);
  EXPECT_TRUE(outputs_match(run_in_stock_runtime(bytes, feed), outputs));
  EXPECT_TRUE(outputs_match({{"picked", text}}, {{"picked", outputs.at("picked")}}));
}

TEST(OrtSession, DoesNotFuseQuantizedLayersIntoSaturatingKernels) {
  const Model model = model_from_text(R"((uint8[1,4] x) => (uint8[1,1] y)
      <int8[4,1] k = {127, 127, 127, 127}, float one = {1}, float step = {1020}, uint8 z = {0}, int8 kz = {0}> {
      a = DequantizeLinear(x, one, z)  b = DequantizeLinear(k, one, kz)  c = MatMul(a, b)  y = QuantizeLinear(c, step, z) })");
  const TensorMap feed{{"x", Tensor::from<std::uint8_t>({1, 4}, {255, 255, 255, 255})}};
  EXPECT_EQ(OrtSession(model).run(feed).at("y").values<std::uint8_t>()[0], 127);
}

TEST(OrtSession, RunsAModelWhoseUntakenBranchDoesNotFitTheShapes) {
  const Model model = model_from_text(R"((float[1,4] x, bool large, float[8,4] w) => (float[1,4] y) { y = If(large) <
      then_branch = a () => (float[1,4] t) { t = MatMul(x, w) }, else_branch = b () => (float[1,4] t) { t = Abs(x) }> })");
  const Tensor x = random_tensor(DataType::Float32, {1, 4}, 1, 0, 1);
  EXPECT_TRUE(outputs_match({{"y", x}}, OrtSession(model).run({{"x", x}, {"large", Tensor(DataType::Bool, {})}})));
}

TEST(OrtSession, RunsOnSeveralThreadsAtOnce) {
  const Model model = model_from_text("(float[N,64] x, float[64,64] w) => (float[N,64] y) { y = MatMul(x, w) }");
  const OrtSession session(model, {.threads = 2});
  std::vector<std::jthread> threads;
  for (int batch = 1; batch <= 3; ++batch) {
    const TensorMap feed = random_feed(model.graph, batch);
    threads.emplace_back([&session, feed, expected = session.run(feed)] {
      for (int i = 0; i < 20; ++i) EXPECT_TRUE(outputs_match(expected, session.run(feed)));
    });
  }
}

TEST(OrtSession, ErrorsNameTheNodeOrInputAndNoSourceFile) {
  const OrtSession session(
      model_from_text("(float[N] x) => (float[2] y) <int64[1] s = {2}> { [view] y = Reshape(x, s) }"));
  const std::string message = error_of([&] { (void)session.run({{"x", Tensor(DataType::Float32, {3})}}); });
  EXPECT_PRED_FORMAT2(IsSubstring, "the Reshape node 'view' failed", message);
  EXPECT_PRED_FORMAT2(IsSubstring, "cannot be reshaped", message);
  EXPECT_PRED_FORMAT2(::testing::IsNotSubstring, "onnxruntime", message);
  EXPECT_PRED_FORMAT2(IsSubstring, "input 'x' is missing", error_of([&] { (void)session.run({}); }));

  const OrtSession list(model_from_text("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }"));
  EXPECT_PRED_FORMAT2(IsSubstring, "output 'y' is a sequence",
                      error_of([&] { (void)list.run({{"x", Tensor(DataType::Float32, {2})}}); }));
}

TEST(OrtSession, ListsEveryUnknownOperatorAtOnce) {
  const Model model = model_from_text(R"((float[2] x) => (float[2] y) {
      [one] a = private.Twice(x)  [known] b = com.microsoft.Gelu(a)  [two] c = private.Twice(b)  [nms] y = EfficientNMS_TRT(c) })");
  EXPECT_EQ(unknown_operators(model), (std::vector<std::string>{"nms", "one", "two"}));
  EXPECT_EQ(unknown_operators(model, {.operator_libraries = {OCTILE_TEST_OPERATORS}}), std::vector<std::string>{"nms"});
  EXPECT_PRED_FORMAT2(IsSubstring, "EfficientNMS_TRT (node 'nms'), private::Twice (node 'one' and 1 more)",
                      error_of([&] { const OrtSession session(model); }));
}

TEST(OrtSession, RunsCustomOperatorsFromALibrary) {
  Model model = model_from_text(kCustom);
  simplify(model, evaluate_constants);
  const TensorMap feed = random_feed(model.graph);
  std::string standard = kCustom;
  const std::string custom = "private.Twice(a)";
  standard.replace(standard.find(custom), custom.size(), "Add(a, a)");
  EXPECT_TRUE(outputs_match(run_in_stock_runtime(onnx_from_text(standard), feed),
                            OrtSession(model, {.operator_libraries = {OCTILE_TEST_OPERATORS}}).run(feed)));
  EXPECT_PRED_FORMAT2(IsSubstring, "operator library 'absent.so'",
                      error_of([&] { const OrtSession session(model, {.operator_libraries = {"absent.so"}}); }));
}

}  // namespace
}  // namespace octile::testing
