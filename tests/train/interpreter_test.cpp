// The trainer's operators against ONNX Runtime, and its gradients against differences of ONNX Runtime's results.

#include <cmath>
#include <cstdlib>

#include "engine/ort/ort_session.h"
#include "support.h"
#include "support/reference/reference.h"
#include "train/editor.h"

namespace octile::testing {
namespace {

struct Case {
  const char* text;
  std::int64_t opset = 17;
};

const std::vector<Case> kCases{
    {R"((float[2,4,7,6] x, float[6,2,3,2] w, float[6] wb) => (float y) {
       y = Conv<group=2, strides=[2,1], dilations=[1,2], pads=[1,0,2,1]>(x, w, wb) })"},
    {R"((float[1,2,8] x, float[3,2,4] w) => (float y, float z) {
       y = Conv<auto_pad="SAME_UPPER", strides=[3]>(x, w)  z = Conv<auto_pad="SAME_LOWER">(x, w) })"},
    {R"((float[1,2,4,4,4] x, float[2,2,3,3,3] w) => (float y) { y = Conv<pads=[1,1,1,1,1,1]>(x, w) })"},
    {R"((float[1,4,3,3] x, float[4,1,3,3] w, float[2] wb) => (float y) {
       y = ConvTranspose<group=2, strides=[2,2], pads=[1,0,0,1], output_padding=[1,0]>(x, w, wb) })"},
    {R"((float[4,3] x, float[5,4] w, float[5] wb, float[5,2] w2) => (float y, float z) {
       y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(x, w, wb)  m = MatMul(y, w2)
       z = Einsum<equation="ij,ik->jk">(m, y) })"},
    {R"((float[2,3,7,6] x) => (float a, float b, float c, float d, float e, float f) {
       a = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
       b = MaxPool<kernel_shape=[2,2], auto_pad="SAME_UPPER">(x)
       c = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)
       d = AveragePool<kernel_shape=[2,3], pads=[0,1,1,0]>(x)  e = GlobalAveragePool(x)  f = GlobalMaxPool(x) })"},
    {R"((float[2,3,9] x) => (float a, float b) {
       a = MaxPool<kernel_shape=[2], strides=[2]>(x)
       b = AveragePool<kernel_shape=[3], pads=[1,1], count_include_pad=1>(x) })"},
    {R"((float[2,3,4,5] x, float[3] w1, float[3] w2, float[3] w3, float[3] v, float[5] w4, float[5] w5) =>
       (float a, float b, float c) {
       a = BatchNormalization(x, w1, w2, w3, v)  b = InstanceNormalization(x, w1, w2)
       c = LayerNormalization<epsilon=0.01>(x, w4, w5) })"},
    {R"((float[2,5] x, float[5] w) => (float a, float b, float c) {
       a = RMSNormalization(x, w)  b = Gelu<approximate="tanh">(x)  c = Mish(x) })",
     23},
    {R"((float[1,2,3,4] x) => (float a, float b, float c) <float[4] s = {1,1,2,3}, int64[4] n = {1,2,5,7}> {
       a = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , s)
       b = Resize<mode="linear">(x, , , n)
       c = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , s) })"},
    {R"((float[3,4] x, float[4] w, float[4] v) => (float y, float z) <float low = {-0.3}, float two = {2}> {
       a = Clip(x, low)  b = LeakyRelu<alpha=0.2>(x)  c = PRelu(x, w)  d = HardSigmoid(x)  e = HardSwish(x)
       f = Elu(x)  g = Softplus(x)  h = Erf(x)  i = Tanh(x)  j = Sigmoid(x)  k = Pow(x, two)  l = Sqrt(v)  m = Log(v)
       n = Div(x, v)  o = Max(x, w)  p = Min(x, w)  q = Abs(x)  r = Neg(x)  s = Exp(x)  t = Sin(x)  u = Cos(x)
       a1 = Reciprocal(v)  a2 = Floor(x)  a3 = Ceil(x)  a4 = Relu(x)  a5 = Sub(x, w)  a6 = Identity(x)
       y = Sum(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, a1, a2, a3, a4, a5, a6)
       less = Less(x, w)  more = GreaterOrEqual(x, low)  both = And(less, more)  none = Not(both)
       z = Where(none, x, v) })"},
    {R"((float[2,3,4] x) => (float a, float b, float c, float d, float e, float f, float g, float h)
       <int64[1] one = {1}, int64 last = {-1}> {
       a = ReduceMean<axes=[0,-1], keepdims=0>(x)  b = ReduceSum(x, one)  c = ReduceMax(x)  d = ReduceL2<axes=[2]>(x)
       e = Softmax<axis=1>(x)  f = LogSoftmax(x)  g = CumSum(x, last)  h = Trilu<upper=0>(x) })"},
    {R"((float[2,8,2,4] x) => (float a, float b, float c, float d, float e, float f, float g, float h, float i)
       <int64[2] from = {-2,1}, int64[2] to = {-100,100}, int64[2] axes = {1,3}, int64[2] steps = {-3,2},
        int64[8] pads = {0,0,1,0,0,0,0,2}, int64[2] sizes = {3,5}, int64[2,2] picks = {-1,0,2,2},
        int64[4] times = {1,2,1,1}> {
       a = Slice(x, from, to, axes, steps)  b = Pad<mode="reflect">(x, pads)  c = Pad(x, pads)
       s, t = Split<axis=1>(x, sizes)  d = Concat<axis=-3>(t, s)  e = Gather<axis=1>(x, picks)
       f = DepthToSpace<blocksize=2, mode="CRD">(x)  u = DepthToSpace<blocksize=2>(x)  v = Transpose<perm=[0,1,3,2]>(u)
       g = SpaceToDepth<blocksize=2>(v)  w = Tile(x, times)  h = Flatten<axis=2>(w)
       k = Unsqueeze(x, from)  l = Transpose(k)  i = Squeeze(l) })"},
    // What exporters write around attention: embeddings, shape arithmetic, positions and a mask.
    {R"((int64[N,S] ids, int64[N,S] mask, float[2,6] w) => (float y)
       <int64 zero = {0}, int64 one = {1}, int64[1] front = {0}, int64[2] heads = {2,-1}, int64[1] second = {1}> {
       e = Gather(w, ids)  shape = Shape(e)  n = Gather(shape, one)  places = Range(zero, n, one)
       half = Div(n, one)  lead = Shape<end=2>(e)  split = Concat<axis=0>(lead, heads)  h = Reshape(e, split)
       ones = ConstantOfShape<value=float[1]{2.0}>(lead)  p = Cast<to=1>(places)  q = Mul(ones, p)
       hidden = Equal(mask, zero)  m = Cast<to=1>(hidden)  wide = Expand(m, second)  r = Add(q, wide)
       flat = Flatten<axis=2>(h)  column = Flatten<axis=2>(r)  y = Mul(flat, column) })"},
    {R"((float[5,2,3] x, float[2,16,3] w, float[2,16,4] wr, float[2,32] wb, float[2,2,4] h, float[2,2,4] c) =>
       (float y, float yh, float yc) <int32[2] lengths = {5,3}> {
       y, yh, yc = LSTM<hidden_size=4, direction="bidirectional">(x, w, wr, wb, lengths, h, c) })"},
    {R"((float[4,2,3] x, float[1,12,3] w, float[1,12,4] wr, float[1,24] wb) => (float y, float yh, float z) {
       y, yh = GRU<hidden_size=4, linear_before_reset=1>(x, w, wr, wb)
       z = GRU<hidden_size=4, direction="reverse">(x, w, wr, wb) })"},
};

std::vector<std::string> output_names(const Graph& graph) {
  std::vector<std::string> names;
  names.reserve(graph.outputs.size());
  for (const TensorSpec& output : graph.outputs) names.push_back(output.name);
  return names;
}

/// The outputs are declared as scalars above, only because the syntax needs some shape.
Model model_of(const Case& given) {
  Model model = model_from_text(given.text, given.opset);
  for (TensorSpec& output : model.graph.outputs) output = {.name = output.name, .type = DataType::Float32};
  return model;
}

double mean_squares(const TensorMap& outputs) {
  double sum = 0;
  for (const auto& [name, output] : outputs) {
    for (const double value : output.values<float>()) sum += value * value / static_cast<double>(output.size());
  }
  return sum;
}

/// Lowers `mean_squares` by changing the input "x", with SGD.
train::Task input_task(const Model& model, const TensorMap& feed) {
  train::GraphEditor editor(model.graph);
  editor.graph.nodes = model.graph.nodes;
  editor.graph.constants["x"] = feed.at("x");
  std::vector<std::string> terms;
  for (const std::string& output : output_names(model.graph)) {
    terms.push_back(editor.add("ReduceMean", {editor.add("Mul", {output, output})}, {{"keepdims", std::int64_t{0}}}));
  }
  const std::string loss = editor.sum(terms);
  return {editor.finish(), loss, {{{"x"}, false}}};
}

TEST(Trainer, ComputesWhatOnnxRuntimeDoes) {
  SKIP_WITHOUT_TRAINER();
  train::Trainer trainer(kOneCore);
  for (const Case& given : kCases) {
    SCOPED_TRACE(given.text);
    const Model model = model_of(given);
    const TensorMap feed = random_feed(model.graph, 3);
    trainer.start({model.graph});
    EXPECT_TRUE(outputs_match(OrtSession(model, {.threads = 1, .optimize = false}).run(feed),
                              trainer.run(feed, output_names(model.graph)), 1e-4));
  }
}

TEST(Trainer, GradientsMatchDifferencesInOnnxRuntime) {
  SKIP_WITHOUT_TRAINER();
  train::Trainer trainer(kOneCore);
  for (const Case& given : kCases) {
    SCOPED_TRACE(given.text);
    const Model model = model_of(given);
    TensorMap feed = random_feed(model.graph, 3);
    if (!feed.contains("x") || contains(given.text, "Floor")) continue;
    const Tensor x = feed.at("x");
    trainer.start(input_task(model, feed));
    feed.erase("x");
    trainer.step({{feed}}, {.rates = {0}});
    const Tensor gradient = trainer.state().at("optimizer:momentum:x");

    double squared_norm = 0;
    for (const double value : gradient.values<float>()) squared_norm += value * value;
    const double length = 0.002 / std::sqrt(squared_norm);
    const OrtSession session(model, {.threads = 1, .optimize = false});
    const auto loss_along = [&](double distance) {
      Tensor& moved = feed["x"] = x.clone();
      for (std::size_t i = 0; float& value : moved.values<float>())
        value += static_cast<float>(distance * gradient.values<float>()[i++]);
      return mean_squares(session.run(feed));
    };
    EXPECT_NEAR((loss_along(length) - loss_along(-length)) / (2 * length) / squared_norm, 1, 0.02);
  }
}

TEST(Trainer, SnapHasTheGradientsOfLsqAndDecideAddsThoseOfItsPenalty) {
  SKIP_WITHOUT_TRAINER();
  train::GraphEditor editor({});
  const std::string x = editor.constant("x", Tensor::from<float>({4}, {0.3F, 1.25F, -7, 9}));
  const std::string scale = editor.constant("s", Tensor::from<float>({}, {0.5F}));
  const std::string h = editor.constant("h", Tensor::from<float>({2}, {0.25F, 0.9F}));
  const std::string y = editor.add_training("Snap", {x, scale}, {{"low", -4.0F}, {"high", 3.0F}});
  const std::string pushed = editor.add_training("Decide", {h, editor.constant("beta", Tensor::from<float>({}, {3})),
                                                            editor.constant("weight", Tensor::from<float>({}, {2}))});
  const std::string loss = editor.add("ReduceSum", {editor.add("Concat", {y, pushed}, {{"axis", std::int64_t{0}}})},
                                      {{"keepdims", std::int64_t{0}}});
  train::Trainer trainer(kOneCore);
  trainer.start({editor.finish(), loss, {{{x, scale, h}, false}}});

  // 1.25 is a tie, and goes to the even level 2.
  EXPECT_TRUE(outputs_match({{y, Tensor::from<float>({4}, {0.5F, 1, -2, 1.5F})}}, trainer.run({}, {y})));
  trainer.step({{{}, 0.25F}, {{}, 0.75F}}, {.rates = {0}});
  TensorMap gradients = trainer.state();
  std::erase_if(gradients, [](const auto& entry) { return !contains(entry.first, "momentum"); });
  EXPECT_TRUE(outputs_match({{"optimizer:momentum:x", Tensor::from<float>({4}, {1, 1, 0, 0})},
                             {"optimizer:momentum:s", Tensor::from<float>({}, {(1 - 0.6F) + (2 - 2.5F) - 4 + 3})},
                             {"optimizer:momentum:h", Tensor::from<float>({2}, {1 + 12 * 0.25F, 1 - 12 * 0.64F})}},
                            gradients));
}

TEST(Trainer, NamesTheNodeThatItCannotRunAndGoesOn) {
  SKIP_WITHOUT_TRAINER();
  train::Trainer trainer(kOneCore);
  const Model unknown = model_from_text("(float[1,3,2,2] x) => (float[1,3,2,2] y) { y = LRN<size=3>(x) }");
  EXPECT_TRUE(contains(error_of([&] { trainer.start({unknown.graph}); }),
                       "'" + unknown.graph.nodes[0].name + "': the trainer has no operator LRN"));
  trainer.start({model_from_text("(float[N] x, float[3] w) => (float[3] y) { y = Add(x, w) }").graph});
  EXPECT_TRUE(
      contains(error_of([&] { trainer.run({{"x", Tensor(DataType::Float32, {2})}}, {"y"}); }), "(Add) in the trainer"));
  EXPECT_EQ(trainer.run({{"x", Tensor(DataType::Float32, {3})}}, {"y"}).at("y").size(), 3);
}

TEST(Trainer, AMissingOrBrokenOneIsReportedWithTheCommandThatAddsIt) {
  setenv("OCTILE_TRAINER", "/nonexistent/octile-trainer", 1);
  EXPECT_TRUE(contains(error_of(train::require_trainer), "is not a file. Unset it"));
  setenv("OCTILE_TRAINER", "/bin/false", 1);
  EXPECT_TRUE(contains(error_of(train::require_trainer), "'make plugins'"));
  unsetenv("OCTILE_TRAINER");
}

}  // namespace
}  // namespace octile::testing
