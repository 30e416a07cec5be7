// ONNX Runtime's rewrites on the patterns that they look for, and on ones that only look like those.

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "engine/ort/ort_session.h"
#include "octile/error.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

/// Brackets that hold a bar are alternatives.
const std::vector<std::string> kPatterns{
    R"~((float[2,4,6,6] x, float[4,4,3,3] w, float[4] w1, float[4] w2, float[4] w3, float[4] v) => (float[] y)
        {c = Conv<pads=[1,1,1,1]>(x, w[|, w1])  y = BatchNormalization<epsilon=[1e-5|0.5]>(c, w1, w2, w3, v)})~",
    R"~((float[2,4,6,6] x, float[4,4,3,3] w, float[4] w1, float[[4,1,1|1,4,1,1|4|4,1|1|1,1,1,1,1|4,1,1,1,1|2,4,1,1]]
        v) => (float[] y)
        {c = Conv(x, w[|, w1])  y = [Add|Mul|Sub|Div]([c, v|v, c])})~",
    R"~((float[2,16,6,6] x, float[[2,16,6,6|1,16,6,6|2,16,1,1|16,1,1|6]] z, float[16,16,3,3] w, float[16] w1) =>
        (float[] y[|, float[] c|, float[] s]) <float low = {-0.2}, float high = {0.4}>
        {c = Conv<pads=[1,1,1,1]>(x, w[|, w1])  d = [Identity|Relu](c)  s = [Add|Sum|Mul]([d, z|z, d|d, d])  y =
        [Relu(s)|Clip(s, low, high)|Clip(s, , high)|Clip(s, high,
        low)|LeakyRelu(s)|HardSigmoid(s)|HardSwish(s)|Tanh(s)|Sigmoid(s)]})~",
    R"~((float[2,16,6,6] x, float[16,16,3,3] w, float[16] w1) => (float[] y) <float low = {-0.2}, float high =
        {0.4}>
        {s = Conv(x, w[|, w1])  y = [Relu(s)|Clip(s, low, high)|Clip(s, , high)|Clip(s, high,
        low)|Clip(s)|LeakyRelu(s)|LeakyRelu<alpha=2.0>(s)|HardSigmoid(s)|HardSigmoid<alpha=0.7>(s)|HardSwish(s)|Tanh(s)|Sigmoid(s)]})~",
    R"~((float[2,16,6,6] x, float[[16|20|32],16,3,3] w) => (float[] y) <float[4] s = {1,1,[2,2|3,2|1.5,2|4,4|1,2]}>
        {c = Conv(x, w)  y = Resize<mode="[nearest|linear]",
        coordinate_transformation_mode="[asymmetric|half_pixel|align_corners|pytorch_half_pixel]",
        nearest_mode="[floor|ceil|round_prefer_floor]">(c, , s)})~",
    R"~((float[2,16,9,9] x, float[[16|20|32],16,3,3] w) => (float[] y)
        {c = Conv(x, w)  y = [MaxPool<|AveragePool<|AveragePool<count_include_pad=1, ]kernel_shape=[[2,2|3,2|7,7]],
        strides=[[1,1|2,2|3,1]][|, pads=[1,0,1,1]|, ceil_mode=1|, auto_pad="SAME_LOWER"]>(c)})~",
    R"~((float[2,16,9,9] x, float[[16|20|32],16,3,3] w) => (float[] y)
        {c = Conv(x, w)  y = [MaxPool<|AveragePool<|AveragePool<count_include_pad=1, ]kernel_shape=[2,2],
        dilations=[[1,1|2,2]][|, pads=[1,0,1,1]]>(c)})~",
    R"~((float[2,16,5,5] x, float[[16|20],16,3,3] w, float[[16|20],16,3,3] w1) => (float[] y)
        {c = Conv(x, w)  d = Conv(x, w1)  y = [Concat<axis=1>(c, d)|Concat<axis=-3>(c, d, c)|Concat<axis=2>(c,
        c)|Concat<axis=0>(c,
        c)|Transpose<perm=[0,2,3,1]>(c)|Transpose<perm=[0,3,2,1]>(c)|GlobalMaxPool(c)|GlobalAveragePool(c)]})~",
    R"~((float[2,16,5,5] x, float[16,16,3,3] w, float[16,16,[5,5|3,3|3,5]] w1) => (float[] y)
        {c = Conv(x, w)  d = Conv(x, w1)  y = [Add|Mul|Sum]([c, d|d, c])})~",
    R"~((float[[4,4|2,4,4|4|1,4,4]] x, float[4,[4|1]] w, float[[4|1|4,1|1,4|4,4|1,1,4|3,1,1,4]] w1) => (float[] y)
        {m = MatMul(x, w)  s = Add([m, w1|w1, m])  y =
        [Identity|Relu|Elu|Selu|Softplus|LeakyRelu|HardSigmoid|ThresholdedRelu|Softsign](s)})~",
    R"~((float[[4,4|2,4,4|4,4,4,4|4]] x, float[[4,4|4,4,4|4]] z) => (float[] y) <float[[1|1,1|1,1,1,1,1]] k = {0.3}>
        {a = [Identity(x)|Mul(x, k)|Div(x, k)|Div(k, x)]  m = MatMul([a, z|z, a|a, a])  y = [Identity(m)|Mul(k,
        m)|Div(m, k)|Div(k, m)]})~",
    R"~((float[4,4,4,4] x, float[[4,4|4,4,4,4|4]] z) => (float[] y)
        {a = Transpose[|<perm=[0,1,3,2]>|<perm=[1,0,3,2]>|<perm=[1,2,0,3]>|<perm=[1,2,3,0]>|<perm=[0,2,1,3]>](x)  y
        = MatMul([a, z|z, a|a, a])})~",
    R"~((float[2,4,4] x) => (float[] y) <float root = {[1.4142135|1.414|1.5]}, float one = {[1|1.1]}, float half =
        {[0.5|0.6]}>
        {d = Div([x, root|x, root|root, x])  e = Erf(d)  a = Add([e, one|one, e])  m = Mul([x, a|x, a|a, x|d, a])  y
        = Mul(m, half)})~",
    R"~((float[2,4,4] z, float[[4|1|4,1|1,1,1,4]] w) => (float[] y)
        {x = Add([z, w|w, z])  y = Gelu[|<approximate="tanh">](x)})~",
    R"~((float[2,4,4] x) => (float[] y) <float[[1|1,1,1,1]] k = {1.7}>
        {m = [Mul(x, k)|Mul(k, x)|Identity(x)]  s = Sigmoid(m)  y = Mul([x, s|s, x|m, s])})~",
    R"~((float[4,4,4] x, float[[4|4,4|4,1|1]] w, float[[4|4,4|4,1|1]] w1) => (float[] y) <float two = {[2|2|3]},
        float small = {[1e-5|0.3]}, int64[1] last = {-1}, int64[1] middle = {1}, int64[2] both = {1,2}>
        {m = ReduceMean[||<keepdims=0>](x, [last|last|middle|both])  d = Sub([x, m|x, m|m, x])  p = Pow([d, two|d,
        two|two, d])  s = ReduceMean[||<keepdims=0>](p, [last|last|middle|both])  a = Add(s, small)  r = Sqrt(a)  n
        = Div([d, r|d, r|r, d])  g = Mul(n, w)  y = Add(g, w1)})~",
    R"~((float[4,4,4] x, float[[4|4,4|4,1|1]] w) => (float[] y) <float two = {[2|2|3]}, float small = {[1e-5|0.3]},
        int64[1] last = {-1}, int64[1] middle = {1}, int64[2] both = {1,2}>
        {p = Pow(x, two)  s = ReduceMean[||<keepdims=0>](p, [last|last|middle|both])  a = Add(s, small)  r = Sqrt(a)
        n = Div([x, r|x, r|r, x])  y = Mul(n, w)})~",
    R"~((float[2,4,4] x, float[[2,4,4|1,4,4|4,4|2,1,4]] z, float[[4|1]] w2, float[[4|4,4]] w) => (float[] y[|,
        float[] s])
        {b = [Identity(x)|Add(x, w2)]  s = Add(b, z)  y = LayerNormalization<axis=[-1|1], epsilon=[1e-5|0.3]>(s,
        w[|, w])})~",
    R"~((float[3,3,3,3] x, float[[3|3,1|3,1,1|1,3,1,1,1]] w) => (float[] y) <int64[1] k = {[1|-1|2]}, int64[8] p =
        {0,1,0,2,0,0,1,0}, int64[1] one = {1}, int64[1] three = {3}, int64[4] r = {1,2,1,3}>
        {t = Transpose<perm=[0,3,1,2]>(x)  u = [Softmax<axis=1>(t)|Add(t, w)|PRelu(t, t)|ReduceSum(t, k)|Pad(t,
        p)|Slice(t, one, three, k)|Concat<axis=-1>(t, t)|Tile(t, r)|CumSum(t, k)|Gather<axis=1>(t,
        one)|MaxPool<kernel_shape=[2,2]>(t)|Resize<mode="linear">(t, , , r)]  y = Transpose<perm=[0,2,3,1]>(u)})~",
    R"~((float[3,1,3,3] x) => (float[] y) <int64[1] k = {[1|-1|2]}, int64[1] two = {2}, int64[4] s =
        {[3,3,1,3|3,3,3,1|0,0,0,0|1,3,-1,3]}>
        {t = Transpose<perm=[0,3,1,2]>(x)  y = [ReduceMax<keepdims=0>(t,
        k)|ReduceMax<keepdims=0>(t)|Squeeze(t)|Squeeze(t, two)|Unsqueeze(t, k)|Reshape(t, s)|Flatten<axis=2>(t)]})~",
    R"~((float[3,20] x, uint8[20,8] w, float[[1|8]] v, float[[8|1|3,1|3,8]] w1) => (float[] y)
        {q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w[, z|])  f = Cast<to=1>(p)  k = Mul(s, v)  m =
        Mul(f, k)  y = [Identity(m)|Add(m, w1)]})~",
    R"~((float[3,20] x, uint8[20,8] w, float[[3,1|3,8|1,1,8]] v) => (float[] y)
        {q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w[, z|])  f = Cast<to=1>(p)  k = Mul(s, v)  y =
        Mul(f, k)})~",
    R"~((float[2,3,4] x) => (float[] y) <float a = {[0.0|-0.0|1]}, float[1] b = {[0.0|-0.0|1]}>
        {l = [LeakyRelu<alpha=0.1>(x)|Div(x, a)]  r = [LeakyRelu<alpha=0.2>(x)|LeakyRelu(x)|Div(x, b)]  y = Max(l,
        r)})~",
    R"~((float[2,4,6,6] x) => (float[] y) <int64[8] p = {0,0,1,1,0,0,[1,1|0,1]}>
        {n = Neg(x)  a = Pad(n, p)  b = [Identity(a)|Cast<to=1>(a)]  y = [MaxPool<|AveragePool<]kernel_shape=[2,2],
        strides=[2,2], ceil_mode=[0|1]>(b)})~",
    R"~((float[2,40] x) => (float[] y) <float s = {0.01}, [int16|uint16|int8] z = {[0|7]}, float low = {0}, float
        high = {0.5}>
        {q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  r = [Relu(d)|Clip(d, low, high)]  p =
        QuantizeLinear(r, s, z)  y = DequantizeLinear(p, s, z)})~",
    R"~((float[1,6,6,4] x) => (float[] y) <int64[4] s = {1,4,[3,3|9,9|4,8]}>
        {a = Transpose<perm=[0,3,1,2]>(x)  r = Resize<mode="[nearest|linear|cubic]"[|, antialias=1]>(a, , , s)  y =
        Transpose<perm=[0,2,3,1]>(r)})~",
    R"~((float[2,4] x) => (float[] y) <float one = {1}>
        {c = Cast<to=1>(x)  r = Div(one, [one|c])  y = Mul(r, c)})~",
};

/// The alternatives from the start of `rest` to its unmatched bracket, with choices made within each.
std::vector<std::string> alternatives(std::string_view& rest, std::mt19937& random) {
  std::vector<std::string> found(1);
  while (!rest.empty()) {
    const char next = rest.front();
    rest.remove_prefix(1);
    if (next == ']') break;
    if (next == '|') {
      found.emplace_back();
    } else if (next == '[') {
      const std::vector<std::string> inner = alternatives(rest, random);
      found.back() += inner.size() == 1 ? "[" + inner[0] + "]" : inner[random() % inner.size()];
    } else {
      found.back() += next;
    }
  }
  return found;
}

/// Returns false for a text whose choices do not make a valid model.
bool expect_same_results(const std::string& text) {
  const std::string bytes = onnx_from_text(text, 21);
  if (!stock_runtime_loads(bytes)) return false;
  const Model model = model_from_bytes(bytes);
  const TensorMap feed = random_feed(model.graph);
  TensorMap expected;
  try {
    // The forms that its kernels get wrong are another test's matter.
    expected = OrtSession(model, {.threads = 1, .optimize = false}).run(feed);
  } catch (const Error&) {
    return false;
  }
  EXPECT_TRUE(outputs_match(expected, OrtSession(model, {.threads = 1}).run(feed), 1e-3, 1e-3)) << text;
  return true;
}

TEST(OrtRewrites, KeepTheResults) {
  for (const std::string& pattern : kPatterns) {
    std::mt19937 random(1);
    std::set<std::string> texts;
    for (int draw = 0; draw < 150; ++draw) {
      std::string_view rest = pattern;
      texts.insert(alternatives(rest, random)[0]);
    }
    EXPECT_GT(std::ranges::count_if(texts, expect_same_results), std::ssize(texts) / 2) << pattern;
  }
}

}  // namespace
}  // namespace octile::testing
