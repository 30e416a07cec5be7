// What the ONNX library does not know: ONNX Runtime's own operators, unknown attributes and newer opsets.

#include <gtest/gtest.h>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/ort/ort_session.h"
#include "graph/fused.h"
#include "graph/operators.h"
#include "graph/simplify.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

using ::testing::IsSubstring;

TEST(ForeignShapes, AreThoseThatOnnxRuntimeGives) {
  const std::string signature = R"((float[N,3,32] x, float[N,5,32] other, int32[N,3] ids, float[32] v, float[32,96] w,
      float[96] w1, int8[32,7] w2, uint8[7,1,16] w3, float[7] v1, float[4,3,3] w4, float[3,32] w5) => (float[] y))";
  for (const std::string node :
       {"a = com.microsoft.Gelu(x)", "a = com.microsoft.BiasGelu(x, v)", "a = com.microsoft.FastGelu(x)",
        "a = com.microsoft.QuickGelu(x)", "a = SimplifiedLayerNormalization(x, v)",
        "n, m, d, a = com.microsoft.SkipLayerNormalization(x, x, v)",
        "a = com.microsoft.Attention<num_heads = 2>(x, w, w1)",
        "a = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [40, 40, 16]>(x, w, w1)",
        "a = com.microsoft.MultiHeadAttention<num_heads = 2>(x, other, other)",
        "a = com.microsoft.FusedMatMul<transB = 1>(x, other)", "a = com.microsoft.FusedMatMul<transA = 1>(x, w5)",
        "a = com.microsoft.DynamicQuantizeMatMul(x, w2, v1)",
        "a = com.microsoft.MatMulNBits<K = 32, N = 7, bits = 4, block_size = 32>(x, w3, v1)",
        R"(a = com.microsoft.FusedConv<activation = "Relu", strides = [2]>(x, w4))",
        "a, m = com.microsoft.EmbedLayerNormalization(ids, , w5, w5, , v, v)"}) {
    SCOPED_TRACE(node);
    Model model = model_from_text(formatted("{}{{{}  y = Relu(a) }}", signature, node));
    const TensorMap feed = random_feed(model.graph);
    const Shape expected = OrtSession(model, {.optimize = false}).run(feed).at("y").shape();
    specialize(model, shapes_of(feed), evaluate_constants);
    EXPECT_EQ(model.graph.outputs.at(0).shape, expected);
  }
}

Model fused_model(const std::string& nodes, std::int64_t opset = 17) {
  return model_from_text(
      R"((float[N,S,32] x, float[N,T,32] other, int32[N,S] ids, int32[N,S] mask, float[32] v, float[32] v1,
          float[96] w1, float[5,32] table, float[9,32] places, float[N,2,S,S] lean, float[32,96] w, uint8[32,96] levels)
          => (float[] y) <float step = {0.01}, uint8 middle = {128}> {)" +
          nodes + "}",
      opset);
}

TEST(FusedOperators, GiveWhatOnnxRuntimeGivesOnceExpanded) {
  const std::string embed =
      "e, m, s = com.microsoft.EmbedLayerNormalization(ids, ids, table, places, table, v, v1, mask)  ";
  const std::string levels = "q, scale, zero = DynamicQuantizeLinear(x)  ";
  for (const std::string& nodes : std::vector<std::string>{
           "y = com.microsoft.Gelu(x)", "y = com.microsoft.BiasGelu(x, v)", "y = com.microsoft.FastGelu(x, v)",
           "y = com.microsoft.QuickGelu(x)", "y = SimplifiedLayerNormalization(x, v)",
           "y = com.microsoft.SkipLayerNormalization(x, x, v, v1, v)",
           "n, m, d, s = com.microsoft.SkipSimplifiedLayerNormalization(x, x, v, v1)  y = Add(n, s)",
           "y = com.microsoft.Attention<num_heads = 2>(x, w, w1, mask, , lean)",
           "y = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [40, 40, 16], scale = 0.1>(x, w, w1)",
           "y = com.microsoft.MultiHeadAttention<num_heads = 4>(x, other, other, w1)",
           "y = com.microsoft.MultiHeadAttention<num_heads = 4>(x, x, x, , mask)",
           "y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(x, other)",
           "y = com.microsoft.DynamicQuantizeMatMul(x, levels, step, middle, w1)",
           levels + "y = com.microsoft.MatMulIntegerToFloat(q, levels, scale, step, zero, middle, w1)",
           levels + "y = com.microsoft.QAttention<num_heads = 2>(q, levels, w1, scale, step, mask, zero, middle)",
           R"(t = QuantizeLinear(table, step, middle)  p = QuantizeLinear(places, step, middle)
              g = QuantizeLinear(v, step, middle)  y, m = com.microsoft.QEmbedLayerNormalization(ids, ids, t, p, t, g, g,
                  mask, step, step, step, step, step, middle, middle, middle, middle, middle))",
           embed + "a = com.microsoft.Attention<num_heads = 2>(e, w, w1, m)  y = Add(a, s)"}) {
    for (const std::int64_t opset : {13, 18}) {
      SCOPED_TRACE(nodes);
      Model model = fused_model(nodes, opset);
      TensorMap feed;
      const std::map<std::string, std::int64_t> sizes = {{"N", 2}, {"S", 3}, {"T", 6}};
      for (std::uint32_t seed = 0; const TensorSpec& input : model.graph.inputs) {
        Shape shape = input.shape;
        for (std::size_t axis = 0; axis < shape.size(); ++axis)
          shape[axis] = shape[axis] < 0 ? sizes.at(input.dim_names[axis]) : shape[axis];
        const bool is_real = is_float(input.type);
        feed[input.name] = random_tensor(input.type, shape, ++seed, is_real ? -1 : 0,
                                         is_real               ? 1
                                         : input.name == "ids" ? 4
                                                               : 255);
      }
      feed["mask"] = Tensor::from<std::int32_t>({2, 3}, {1, 1, 1, 1, 1, 0});
      model.graph.constants["levels"] = feed.at("levels");
      std::erase_if(model.graph.inputs, [](const TensorSpec& input) { return input.name == "levels"; });
      const Tensor expected = OrtSession(model, {.optimize = false}).run(feed).at("y");
      ASSERT_TRUE(expand_fused_operators(model));
      for (const Node& node : model.graph.nodes) EXPECT_TRUE(node.domain.empty()) << node.op;
      EXPECT_GT(sqnr_between(expected, OrtSession(model, {.optimize = false}).run(feed).at("y")), 80);
    }
  }
}

TEST(FusedOperators, StayInFormsThatHaveNoPlainSpellingHere) {
  for (const std::string nodes : {"y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x)",
                                  "n, y = com.microsoft.SkipLayerNormalization(x, x, v)",
                                  "h = Cast<to = 10>(x)  g = com.microsoft.Gelu(h)  y = Cast<to = 1>(g)"}) {
    Model model = fused_model(nodes);
    EXPECT_FALSE(expand_fused_operators(model)) << nodes;
  }
}

std::string refusal_of(const std::string& nodes, std::int64_t opset) {
  return error_of(
      [&] { model_from_text("(float[1,4,4,4] x, float[4,4] w, int64[1,1] i) => (float[] y) {" + nodes + "}", opset); });
}

TEST(LoadModel, RefusesWhatItWouldHaveToIgnore) {
  EXPECT_PRED_FORMAT2(IsSubstring, "the attribute 'mode'",
                      refusal_of(R"(y = SpaceToDepth<blocksize = 2, mode = "CRD">(x))", 21));
  EXPECT_PRED_FORMAT2(IsSubstring, "the attribute 'mode'",
                      refusal_of(R"(y = SpaceToDepth<blocksize = 2, mode = "RCD">(x))", 28));
  EXPECT_PRED_FORMAT2(IsSubstring, "the attribute 'dilations'",
                      refusal_of("y = AveragePool<kernel_shape = [2,2], dilations = [2,2]>(x)", 17));
  EXPECT_PRED_FORMAT2(IsSubstring, "the auto_pad 'SAME'",
                      refusal_of(R"(y = MaxPool<kernel_shape = [2,2], auto_pad = "SAME">(x))", 17));
  EXPECT_PRED_FORMAT2(IsSubstring, "the reduction 'mean'",
                      refusal_of(R"(y = ScatterND<reduction = "mean">(x, i, x))", 29));
  EXPECT_PRED_FORMAT2(IsSubstring, "no matrix", refusal_of("y = Gemm(x, w)", 29));
  EXPECT_PRED_FORMAT2(IsSubstring, "(Log1p) is an operator of opset 29", refusal_of("y = Log1p(x)", 29));
}

TEST(LoadModel, LowersANewerOpsetThatChangesNothing) {
  const std::string text = "(float[2,4] x, float[4,3] w) => (float[2,3] y) { g = Gemm(x, w)  y = Tanh(g) }";
  const Model model = model_from_text(text, kNewestReadableOpset);
  EXPECT_EQ(model.opsets.at(""), 22);
  const TensorMap feed = random_feed(model.graph);
  EXPECT_TRUE(outputs_match(run_in_stock_runtime(onnx_from_text(text), feed), OrtSession(model).run(feed)));
}

}  // namespace
}  // namespace octile::testing
