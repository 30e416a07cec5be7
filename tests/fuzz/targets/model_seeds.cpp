#include <onnx/onnx_pb.h>

#include <array>
#include <utility>

#include "conformance/random_graph.h"
#include "fuzz/targets/targets.h"
#include "graph/onnx_io.h"
#include "support/reference/reference.h"

namespace octile::fuzz {
namespace {

/// Each with its opset. Between them they reach the rewrites of `simplify` and the families of the compiler's rules.
constexpr std::array<std::pair<int, const char*>, 15> kModels{{
    {17, R"((float[N,2,5,5] x, float[4,1,3,3] w, float[4] v, float[4,1,1] wk) => (float y)
      <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
      a = Pad(x, pads)  b = Conv<group = 2, strides = [2, 1]>(a, w)  c = BatchNormalization(b, v, v, v, v)
      d = Mul(c, wk)  e = Relu(d)  f = MaxPool<kernel_shape = [2, 2], ceil_mode = 1>(e)  y = GlobalAveragePool(f) })"},
    {17, R"((float[1,2,3,3] x, int8[2,2,2,2] w) => (float y) <float s = {0.1}, int8 z = {0}, float[2] t = {0.1, 0.2},
      float[4] scales = {1, 1, 2, 2}> {
      q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  b = DequantizeLinear<axis = 1>(w, t)
      c = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 1]>(a, b)  d = Resize<mode = "linear">(c, , scales)
      y = AveragePool<kernel_shape = [3, 3], auto_pad = "SAME_UPPER", count_include_pad = 1>(d) })"},
    {17, R"((float[N,T,4] x, float[4,4] w, float[4] v, bool[T,T] mask) => (float y)
      <int64[1] zero = {0}, int64[1] two = {2}, int64[2] heads = {2, 2}, float low = {-10000}> {
      n = LayerNormalization(x, v, v)  p = MatMul(n, w)  shape = Shape(x)  front = Slice(shape, zero, two)
      target = Concat<axis = 0>(front, heads)  r = Reshape(p, target)  q = Transpose<perm = [0, 2, 1, 3]>(r)
      k = Transpose<perm = [0, 2, 3, 1]>(r)  s = MatMul(q, k)  m = Where(mask, s, low)  a = Softmax(m)
      y = MatMul(a, q) })"},
    {17, R"((float[N,2,4] x, float[4,2,3] w, float[2,3,4] wo) => (float y) {
      q = Einsum<equation = "...c,cde->...de">(x, w)  s = Einsum<equation = "aecd,abcd->acbe">(q, q)
      m = Einsum<equation = "acbe,aecd->abcd">(s, q)  y = Einsum<equation = "cde, abcd">(wo, m) })"},
    {17, R"((int8[3,1,2] x, int8[2,8,2] w, float[2,16] wb, int8[1,6,2] wg, int32[1] lengths) => (float y, float g)
      <float s = {0.1}> { a = DequantizeLinear(x, s)  b = DequantizeLinear(w, s)  c = DequantizeLinear(wg, s)
      y, h = LSTM<hidden_size = 2, direction = "bidirectional">(a, b, b, wb, lengths)
      g = GRU<hidden_size = 2, linear_before_reset = 1>(a, c, c) })"},
    {18, R"((float[1,4,2,2] x, int64[2] ids) => (float y, float z) <int64[1] one = {1}, int64[1] back = {-1},
      int64[1] start = {-9}, int64[4] wide = {2, 1, 1, 1}, int64[1,2] at = {0, 1}, int64[2] pads = {1, 1}> {
      a = DepthToSpace<blocksize = 2>(x)  b = SpaceToDepth<blocksize = 2>(a)  c, d = Split<axis = 1, num_outputs = 2>(b)
      e = Slice(c, back, start, one, back)  f = Concat<axis = 2>(e, d)  g = Expand(f, wide)  h = Gather<axis = 2>(g, ids)
      i = Pad<mode = "reflect">(h, pads, , back)  y = ReduceMean<keepdims = 0>(i, one)  z = GatherND(x, at) })"},
    {17, R"((float[1,3,3,2] x, float[2,2,1,1] w, float[2] wb, int8[3,2] wq) => (float y) <float s = {0.5}> {
      a = Transpose<perm = [0, 3, 1, 2]>(x)  b = Conv(a, w)  c = Transpose<perm = [0, 2, 3, 1]>(b)  d = Add(c, wb)
      e = PRelu(d, wb)  f = ReduceMax<axes = [1, 2], keepdims = 0>(e)  g = DequantizeLinear(wq, s)  h = Transpose(g)
      y = Gemm<alpha = 2.0>(f, h, s) })"},
    {17, R"((float[2,3] x) => (float y) <int64 zero = {0}, int64 one = {1}, int64[2] times = {2, 1}> {
      shape = Shape(x)  n = Gather(shape, one)  r = Range(zero, n, one)  c = Cast<to = 1>(r)  sizes = Abs(shape)
      k = ConstantOfShape<value = float[1] {2}>(sizes)  m = Mul(k, c)  a = Add(x, m)  y = Tile(a, times) })"},
    {17, R"((float[2] x, bool c) => (float y) <int64 n = {3}, bool yes = {1}> { empty = SequenceEmpty()
      list = Loop(n, , empty) <body = step (int64 i, bool go, seq(float[2]) before) => (bool on, seq(float[2]) after) {
        on = Identity(go)  after = SequenceInsert(before, x) }>
      all = ConcatFromSequence<axis = 0>(list)
      y = If(yes) <then_branch = a () => (float t) { t = Relu(all) }, else_branch = b () => (float t) { t = Neg(x) }> })"},
    {17, R"((float[2] x) => (float y) { y = private.Twice<slope = 0.5>(x) }
      <domain: "private", opset_import: ["": 17, "private": 1]>
      Twice <slope> (a) => (b) { t = private.Once<slope: float = @slope>(a)  b = private.Once<slope = 0.1>(t) }
      <domain: "private", opset_import: ["": 17]> Once <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) })"},
    {8, R"((float[1,2,2,2] x) => (float y, float z) {
      a = ImageScaler<scale = 2.0, bias = [1.0, 2.0]>(x)  b = Upsample<scales = [1.0, 1.0, 2.0, 2.0]>(a)
      c = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 1], value = 1.0>(b)  d = Slice<starts = [1], ends = [9], axes = [2]>(c)
      e = Clip<min = 0.0>(d)  f = Softmax(e)  g = Squeeze<axes = [0]>(f)  y, i = TopK<k = 1>(g)
      z = Scan<num_scan_inputs = 1, body = step (float[2,2] row) => (float[2,2] out) { out = Neg(row) }>(, x) })"},
    {17, R"((uint8[1,2,3,3] x, int8[2,2,2,2] w, int8[8,2] wm) => (float y, uint8 z)
      <float s = {0.1}, uint8 u = {3}, int8 i = {0}, float[2] t = {0.1, 0.2}, int32[2] bias = {1, 2}> {
      a = QLinearConv(x, s, u, w, t, i, s, u, bias)  b = com.microsoft.QLinearAdd(a, s, u, a, s, u, s, u)
      c = Flatten(b)  d = MatMulInteger(c, wm, u)  y = Cast<to = 1>(d)
      z = com.microsoft.QGemm(c, s, u, wm, t, i, bias, s, u) })"},
    {23, R"((float[1,2,3,2] x, float[2] v, float[3,3] mask) => (float y) {
      a = Attention<scale = 0.5>(x, x, x, mask)  b = RMSNormalization(a, v)  c = Gelu<approximate = "tanh">(b)
      d = InstanceNormalization(c, v, v)  y = LogSoftmax<axis = 1>(d) })"},
    {17,
     R"((float16[2,4] x) => (float16 y) <float half = {0.5}, float root = {1.41421}, float one = {1}, float two = {2}> {
      f = Cast<to = 1>(x)  m = ReduceMean<axes = [-1]>(f)  c = Sub(f, m)  p = Pow(c, two)  v = ReduceMean<axes = [-1]>(p)
      e = Add(v, half)  s = Sqrt(e)  n = Div(c, s)  a = Div(n, root)  b = Erf(a)  d = Add(b, one)  g = Mul(n, d)
      h = Mul(g, half)  t = Greater(h, one)  k = Where(t, one, h)  y = CastLike(k, x) })"},
    {17, "(float[4] x, float[4] w) => (float y) { y = Add(x, w) }"},
}};

/// The last of those models with its constant in a file, and with a sparse one in its place.
void add_stored_forms(Seeds& seeds) {
  onnx::ModelProto external;
  if (!external.ParseFromString(seeds.back())) return;
  onnx::ModelProto sparse = external;
  onnx::TensorProto& weights = *external.mutable_graph()->mutable_initializer(0);
  weights.clear_raw_data();
  weights.set_data_location(onnx::TensorProto::EXTERNAL);
  for (const auto& [key, value] : {std::pair{"location", "weights"}, {"offset", "8"}, {"length", "16"}}) {
    onnx::StringStringEntryProto& field = *weights.add_external_data();
    field.set_key(key);
    field.set_value(value);
  }
  seeds.push_back(external.SerializeAsString());

  onnx::SparseTensorProto& scattered = *sparse.mutable_graph()->add_sparse_initializer();
  *scattered.mutable_values() = sparse.graph().initializer(0);
  sparse.mutable_graph()->clear_initializer();
  scattered.add_dims(4);
  scattered.mutable_indices()->set_data_type(onnx::TensorProto::INT64);
  scattered.mutable_indices()->add_dims(4);
  for (const int index : {0, 1, 2, 3}) scattered.mutable_indices()->add_int64_data(index);
  seeds.push_back(sparse.SerializeAsString());
}

}  // namespace

Seeds model_seeds(const Folder& /*folder*/) {
  Seeds seeds;
  for (const auto& [opset, text] : kModels) seeds.push_back(testing::onnx_from_text(text, opset));
  add_stored_forms(seeds);
  for (const std::uint32_t seed : {1, 2, 3}) {
    seeds.push_back(serialize_model(testing::random_graph(seed, testing::Numbers::Quantized)));
  }
  return seeds;
}

}  // namespace octile::fuzz
