// Small models that ask for too much, or that once crashed a stage between reading and running.

#include <gtest/gtest.h>
#include <onnx/onnx_pb.h>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/ort/ort_session.h"
#include "engine/session.h"
#include "fuzz/targets/targets.h"
#include "graph/model_limits.h"
#include "graph/onnx_io.h"
#include "graph/simplify.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

using ::testing::IsSubstring;

/// Of everything that the engine does before it runs a model.
std::string preparation_error(const std::string& bytes) {
  return error_of([&] {
    Model model = model_from_bytes(bytes);
    simplify(model, evaluate_constants);
    specialize(model, {}, evaluate_constants);
  });
}

/// `pattern` for 0 and 1, then for 1 and 2, and so on.
std::string chain(std::format_string<const int&, const int&> pattern, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += formatted(pattern, i, i + 1) + "\n";
  return text;
}

/// Functions that each call the next, `calls` times.
std::string nested_functions(int depth, int calls) {
  constexpr std::string_view kHead = R"(<domain: "private", opset_import: ["": 17, "private": 1]>)";
  std::string text = "(float[2] x) => (float[2] y) { y = private.F0(x) }";
  for (int i = 0; i < depth - 1; ++i) {
    text += formatted("{} F{} (a) => (b) {{ t = {}(a)  b = private.F{}(t) }}", kHead, i,
                      calls == 1 ? "Neg" : formatted("private.F{}", i + 1), i + 1);
  }
  return onnx_from_text(text + formatted("{} F{} (a) => (b) {{ b = Relu(a) }}", kHead, depth - 1));
}

std::string nested_branches(int depth) {
  std::string body = "y0 = Relu(x)";
  for (int i = 0; i < depth; ++i) {
    body = formatted(
        "y{1} = If(c) <then_branch = a () => (float y{0}) {{ {2} }}, else_branch = b () => (float e) {{ e = Neg(x) }}>",
        i, i + 1, body);
  }
  return onnx_from_text(formatted("(float x, bool c) => (float y{}) {{ {} }}", depth, body));
}

TEST(ModelLimits, TensorsOfTerabytesAreRefusedByName) {
  const std::string huge =
      "(float[1] x) => (float y) <int64[2] n = {1000000, 1000000}, float a = {0}, float b = {1e12}, float c = {1}>";
  for (const char* body :
       {"[big] y = ConstantOfShape(n)", "[big] y = Expand(x, n)", "m = Expand(c, n)  [big] y = Tile(m, n)",
        "[big] y = Range(a, b, c)", "m = Abs(n)  [big] y = ConstantOfShape(m)"}) {
    const std::string message = preparation_error(onnx_from_text(formatted("{} {{ {} }}", huge, body)));
    EXPECT_PRED_FORMAT2(IsSubstring, "over the limit of 68719476736 elements", message) << body;
    EXPECT_PRED_FORMAT2(IsSubstring, "Node '", message);
  }
  EXPECT_PRED_FORMAT2(IsSubstring, "'test.onnx'. The input 'x' has the shape ?x1000000x1000000",
                      preparation_error(onnx_from_text("(float[N,1000000,1000000] x) => (float y) { y = Relu(x) }")));
  Model open = model_from_text("(float[N,M] x) => (float y) { y = Relu(x) }");
  EXPECT_PRED_FORMAT2(IsSubstring, "over the limit",
                      error_of([&] { specialize(open, {{"x", {1 << 20, 1 << 20}}}, evaluate_constants); }));
}

TEST(ModelLimits, RanksCannotGrowWithoutEnd) {
  const std::string doubling = "(int64[1,1] x0) => (int64 x40) {" + chain("x{1} = Gather(x{0}, x{0})", 40) + "}";
  EXPECT_PRED_FORMAT2(IsSubstring, "33 dimensions", preparation_error(onnx_from_text(doubling)));
  for (const char* node : {"ConstantOfShape(n)", "Expand(x, n)", "Reshape(x, n)"}) {
    const std::string text = formatted("(float x, int64[4000000000] n) => (float y) {{ y = {} }}", node);
    Model model = model_from_text(text);
    infer_shapes(model);
    EXPECT_FALSE(model.graph.spec("y")->has_rank) << node;
  }
}

TEST(ModelLimits, AnEndlessShapeIsSeenBesideAStrayInputAndInASparseTensor) {
  for (const char* text : {"(float x, int64[4000000000] n) => (float y) { y = ConstantOfShape(n, x) }",
                           "(float x, sparse_tensor(int64[4000000000]) n) => (float y) { y = Expand(x, n) }"}) {
    EXPECT_FALSE(model_from_text(text, 8).graph.spec("y")->has_rank) << text;
  }
}

TEST(ModelLimits, NodesThatWouldCrashOnnxsRulesHaveNoShape) {
  for (const char* node :
       {"y = DepthToSpace<blocksize = 4294967296>(x)", "y, z = Split<num_outputs = 4294967296>(x)",
        "y, mean = LayerNormalization<axis = 9223372036854775807>(x, x)", "y = OneHot(x, none, x)",
        "y = GatherND<batch_dims = -5>(x, none)",
        "y = Conv<pads = [9223372036854775807, 0, 9223372036854775807, 0]>(x, x)",
        "y = Scan<num_scan_inputs = 1073741824, body = b (float r) => (float s) { s = Neg(r) }>(x)"}) {
    Model model =
        model_from_text(formatted("(float[2,4,1,1] x) => (float y) <int64[0] none = {{}}> {{ {} }}", node), 18);
    infer_shapes(model);
    EXPECT_FALSE(model.graph.spec("y")->has_rank) << node;
  }
  Model model = model_from_text("(float[2] x) => (float y) { y = Identity(x) }");
  model.graph.nodes[0] = {.op = "LabelEncoder", .domain = "ai.onnx.ml", .inputs = {""}, .outputs = {"y"}};
  model.opsets["ai.onnx.ml"] = 1;
  infer_shapes(model);
  EXPECT_FALSE(model.graph.spec("y")->has_rank);
}

TEST(ModelLimits, PaddingThatWrapsAroundIsNeitherFoldedNorRun) {
  const Model model = model_from_text(R"((float[1,1,4] x) => (float y)
    <int64[6] n = {0, 0, 9223372036854775807, 0, 0, 9223372036854775807}, float[1,1,1] w = {1}> {
      [wide] p = Pad(x, n)  y = Conv<pads = [1, 1]>(p, w) })");
  const std::string message = error_of(
      [&] { Session(model, {.device = "cpu", .threads = 1, .allow_fallback = false}).run(random_feed(model.graph)); });
  EXPECT_PRED_FORMAT2(IsSubstring, "Pad 'wide': the shape of 'p' is not known", message);
}

TEST(ModelLimits, OperatorsFromOutsideTheirOpsetStillNeedTheirInputs) {
  for (const char* node : {"CastLike(x)", "ImageScaler()", "DynamicSlice(x)"}) {
    const std::string text = formatted("(float[2] x) => (float y) {{ [odd] y = {} }}", node);
    EXPECT_PRED_FORMAT2(IsSubstring, "node 'odd'", preparation_error(onnx_from_text(text, 8)));
  }
}

TEST(ModelLimits, AnOldSoftmaxKeepsAnAxisThatIsOutOfRange) {
  const Model model = model_from_text("(float[2] x) => (float y) { y = Softmax<axis = 9223372036854775807>(x) }", 11);
  EXPECT_EQ(operators_of(model), "Shape Flatten Softmax Reshape");
}

TEST(ModelLimits, AnOutputThatTheOperatorLacksIsRefused) {
  EXPECT_PRED_FORMAT2(IsSubstring, "too many outputs",
                      preparation_error(onnx_from_text("(float[2] x) => (float y, float z) { y, z = Neg(x) }")));
}

TEST(ModelLimits, TheEngineLeavesNodesThatWouldOverwhelmItsKernels) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"y = Conv<pads = [32768, 32768, 0, 0], dilations = [32768, 32768]>(a, b)", "nothing but padding"},
      {"y = ConvTranspose<pads = [32768, 32768, 0, 0], strides = [32768, 32768]>(a, b)", "far larger than its kernel"},
      {"y = ConvTranspose<pads = [32768, 32768, 0, 0], dilations = [32768, 32768]>(a, b)",
       "far larger than its kernel"},
      {"c = DequantizeLinear(w, s, wide)  y = Conv(a, c)", "its zero point is not int8"}};
  for (const auto& [nodes, reason] : cases) {
    const Model model = model_from_text(
        "(int8[1,1,2,2] x, int8[1,1,2,2] w) => (float y) <float s = {0.1}, int64 wide = {-9223372036854775807}> {"
        "a = DequantizeLinear(x, s)  b = DequantizeLinear(w, s)" +
        nodes + "}");
    Session session(model, {.device = "cpu", .threads = 1, .allow_fallback = false});
    EXPECT_PRED_FORMAT2(IsSubstring, reason, error_of([&] { session.run(random_feed(model.graph)); }));
  }
}

TEST(ModelLimits, FoldingStopsBeforeItFillsTheMemory) {
  Model model = model_from_text("(float[1] x, float[1024] w0) => (float y) {" +
                                chain("w{1} = Concat<axis = 0>(w{0}, w{0})", 25) + "y = Add(x, w25) }");
  std::size_t folded = 0;
  simplify(model, [&](const Model& part) {
    TensorMap results;
    for (const TensorSpec& output : part.graph.outputs) {
      const Shape shape{std::int64_t{1024} << std::stoi(output.name.substr(1))};
      folded += (results[output.name] = Tensor(DataType::Float32, shape, nullptr)).byte_size();
    }
    return results;
  });
  EXPECT_GT(folded, 1U << 24);
  EXPECT_LT(folded, 1U << 27);
}

TEST(ModelLimits, SubGraphsAndFunctionsNestUpToALimit) {
  EXPECT_EQ(preparation_error(nested_branches(kMaxGraphDepth)), "(no error)");
  EXPECT_PRED_FORMAT2(IsSubstring, "more than 30 deep", preparation_error(nested_branches(kMaxGraphDepth + 1)));
  EXPECT_EQ(std::ssize(model_from_bytes(nested_functions(kMaxCallDepth, 1)).graph.nodes), kMaxCallDepth);
  EXPECT_PRED_FORMAT2(IsSubstring, "more than 64 deep", preparation_error(nested_functions(kMaxCallDepth + 1, 1)));
  EXPECT_PRED_FORMAT2(IsSubstring, "more than 1000000 nodes", preparation_error(nested_functions(40, 2)));
}

TEST(ModelLimits, SubGraphsThatDoubleAsTheyArePassedOnAreRefused) {
  constexpr int kDepth = 25;
  constexpr std::string_view kHead = R"(<domain: "private", opset_import: ["": 17, "private": 1]>)";
  std::string text = "(bool c) => (bool y) { y = private.F0<body = b () => (bool r) { r = Not(c) }>(c) }";
  for (int i = 0; i < kDepth; ++i) {
    text += formatted(R"({} F{} <body> (a) => (b) {{ b = private.F{}<body = twice () => (bool r) {{
                           r = If<then_branch: graph = @body, else_branch: graph = @body>(a) }}>(a) }})",
                      kHead, i, i + 1);
  }
  text += formatted("{} F{} <body> (a) => (b) {{ b = Not(a) }}", kHead, kDepth);
  EXPECT_PRED_FORMAT2(IsSubstring, "they expand to more than", preparation_error(onnx_from_text(text)));
}

TEST(ModelLimits, ASparseConstantCannotFillTheMemory) {
  onnx::ModelProto proto;
  for (const std::string& seed : fuzz::model_seeds({})) {
    if (proto.ParseFromString(seed) && proto.graph().sparse_initializer_size() > 0) break;
  }
  proto.mutable_graph()->mutable_sparse_initializer(0)->set_dims(0, std::int64_t{1} << 35);
  EXPECT_PRED_FORMAT2(IsSubstring, "sparse constants fill", preparation_error(proto.SerializeAsString()));
}

TEST(ModelLimits, NoAttributeCarriesAPathPastTheCheck) {
  onnx::ModelProto proto;
  ASSERT_TRUE(proto.ParseFromString(onnx_from_text("(float x) => (float y) { y = private.Lookup(x) }")));
  onnx::AttributeProto& tables = *proto.mutable_graph()->mutable_node(0)->add_attribute();
  tables.set_name("tables");
  tables.set_type(onnx::AttributeProto::TENSORS);
  tables.add_tensors();
  EXPECT_EQ(preparation_error(proto.SerializeAsString()), "(no error)");
  tables.mutable_tensors(0)->set_data_location(onnx::TensorProto::EXTERNAL);
  EXPECT_PRED_FORMAT2(IsSubstring, "attribute 'tables'", preparation_error(proto.SerializeAsString()));
}

}  // namespace
}  // namespace octile::testing
