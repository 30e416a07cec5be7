// Sessions, engines and engine files: fallbacks, shapes, device pointers, contexts and bad input.

#include <algorithm>
#include <future>

#include "core/files.h"
#include "core/tensors.h"
#include "engine/devices.h"
#include "engine/engine_file.h"
#include "engine/session/suite.h"
#include "graph/onnx_io.h"
#include "graph/parts.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

using enum Quantization;
using Int = std::int64_t;

const EngineOptions kOnCpu{.device = "cpu", .threads = 2};

/// Convolution, Sin (for which there is no kernel), convolution, with a residual around the Sin.
Model interrupted(Quantization quantization) {
  Net net(quantization);
  const std::string first = net.carry(net.layer(net.input("x", {-1, 8, 5, 5}), 8, 16, 3));
  return net.finish({net.add("Add", {net.layer(net.add("Sin", {first}), 16, 16, 1), first})});
}

std::vector<std::string> fallback_names(const std::vector<LayerReport>& layers) {
  std::vector<std::string> names;
  for (const LayerReport& layer : layers) {
    if (layer.fallback) names.push_back(layer.name.substr(0, layer.name.find_first_of("0123456789")));
    EXPECT_TRUE(!layer.fallback || !layer.reason.empty()) << layer.name;
  }
  return names;
}

/// A tensor in a back end's memory.
struct Resident {
  Resident(Backend& owner, const Tensor& value)
      : backend(owner), host(value.clone()), memory(owner.allocate(value.byte_size())) {
    backend.upload(memory.get(), host.data(), host.byte_size());
  }
  [[nodiscard]] DeviceTensor view() const { return {memory.get(), host.shape()}; }
  const Tensor& read() {
    backend.download(host.data(), memory.get(), host.byte_size());
    return host;
  }

  Backend& backend;
  Tensor host;
  std::shared_ptr<void> memory;
};

TEST_P(OnDevice, RelaysTensorsThroughTheSessionsOfAModelsParts) {
  Model model = interrupted(None);
  infer_shapes(model);
  std::vector<Session> parts;
  for (const Model& part :
       cut_into_parts(model, [](int, int) { return true; }, [](const std::string&) { return true; }))
    parts.push_back(open(part, true));
  for (const Int batch : {2, 1, 2}) {
    Relay relay{.host = random_feed(model, batch)};
    const TensorMap expected = reference_outputs(model, relay.host);
    for (Session& part : parts) part.relay(relay);
    const std::string& output = model.graph.outputs[0].name;
    expect_close(expected, {{output, relay.on_host(output)}}, least_sqnr(model));
  }
}

TEST_P(OnDevice, RunsAroundFallbacksAtAnyBatchSize) {
  const Model model = interrupted(Everywhere);
  Session session = open(model, true);
  for (const Int batch : {2, 1, 2}) {
    const TensorMap feed = random_feed(model, batch);
    expect_close(reference_outputs(model, feed), session.run(feed), least_sqnr(model));
  }
  const std::vector<LayerReport> layers = session.inspect(random_feed(model));
  EXPECT_EQ(fallback_names(layers), std::vector<std::string>{"Sin"}) << listing(layers);
  EXPECT_EQ(int8_mac_share(layers), 1);
  EXPECT_EQ(session.run(random_feed(model, 0)).begin()->second.shape(), (Shape{0, 16, 5, 5}));
}

TEST_P(OnDevice, ArrangesWeightsAgainWhenThePaddingDependsOnTheShape) {
  Net net(Everywhere);
  const Attributes attributes{{"strides", Ints{3, 3}}, {"output_shape", Ints{9, 9}}};
  const Model model =
      net.finish({net.weighted("ConvTranspose", net.input("x", {1, 6, -1, -1}), {6, 2, 4, 4}, attributes)});
  Session session = open(model);
  for (const Int size : {3, 4, 5}) {
    const TensorMap feed = random_feed(model, size);
    expect_close(reference_outputs(model, feed), session.run(feed), least_sqnr(model));
  }
}

TEST_P(OnDevice, RunsQLinearOperatorsInInt8) {
  Net net(None);
  const std::string zero = net.constant(Tensor::from<std::uint8_t>({}, {128}));
  const std::string scale = net.scalar(0.0237F);
  const auto conv = [&](const std::string& x) {
    const std::string weights = net.constant(random_tensor(DataType::UInt8, {8, 8, 3, 3}, 1, 0, 255));
    const std::string bias = net.constant(random_tensor(DataType::Int32, {8}, 2, -9000, 9000));
    return net.add("QLinearConv", {x, scale, zero, weights, net.scalar(0.0017F), zero, scale, zero, bias});
  };
  const std::string x = net.add("QuantizeLinear", {net.input("x", {1, 8, 12, 12}), scale, zero});
  const Model model = net.finish({conv(net.max_pool(conv(x), 2, 2))}, DataType::UInt8);
  check(model);
  EXPECT_EQ(int8_mac_share(open(model).inspect(random_feed(model))), 1);
}

TEST_P(OnDevice, RunsShapesThatDependOnTheData) {
  Net net(Everywhere);
  const std::string scores = net.reshape(net.layer(net.input("x", {1, 8, 4, 4}), 8, 4, 1), {-1});
  const std::string found = net.add("NonZero", {net.add("Greater", {scores, net.scalar(0.5F)})});
  const std::string kept = net.add("Sigmoid", {net.add("Gather", {scores, found})});
  check(net.finish({kept, net.add("Shape", {"x"}), "x"}, DataType::Unknown), true);
}

TEST_P(OnDevice, CountsTheWorkOfAnEinsumThatFallsBack) {
  const Model model = model_from_text(
      R"((float[5,2,3] x, float[2,3,4] z) => (float[5,4] y) { y = Einsum<equation = "bij,ijk->bk">(x, z) })");
  const std::vector<LayerReport> layers = open(model, true).inspect(random_feed(model.graph));
  ASSERT_EQ(layers.size(), 1);
  EXPECT_EQ(layers[0].multiply_adds, 5 * 2 * 3 * 4);
}

TEST_P(OnDevice, KeepsASequenceInsideOneFallback) {
  Net net(Everywhere);
  const std::string first = net.add("Sin", {net.layer(net.input("x", {1, 8, 4, 4}), 8, 8, 1)});
  const std::string sequence =
      net.add("SequenceInsert", {net.add("SequenceConstruct", {first}), net.layer(first, 8, 8, 1)});
  check(net.finish({net.add("ConcatFromSequence", {sequence}, {{"axis", Int{1}}})}), true);
}

TEST_P(OnDevice, TakesAndGivesSequencesAroundNativeLayers) {
  const std::string layers =
      R"(q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  k = DequantizeLinear(w, s)  y = Conv(d, k))";
  const std::string constants = "<float s = {0.01}, int64 i = {1}>";
  const Model plain =
      model_from_text("(float[1,8,4,4] x, int8[8,8,1,1] w) => (float[1,8,4,4] y) " + constants + "{" + layers + "}");
  Session session =
      open(model_from_text("(seq(float[1,8,4,4]) list, int8[8,8,1,1] w) => (seq(float[1,8,4,4]) longer) " + constants +
                           "{ x = SequenceAt(list, i) " + layers + " longer = SequenceInsert(list, y) }"),
           true);
  const Tensor first = random_feed(plain, 1, 1).at("x");
  const Tensor second = random_feed(plain, 1, 2).at("x");
  const Tensor last = reference_outputs(plain, {{"x", second}}).at("y");
  expect_close({{"longer[0]", first}, {"longer[1]", second}, {"longer[2]", last}},
               session.run({{"list[0]", first}, {"list[1]", second}}), least_sqnr(plain));
}

TEST_P(OnDevice, EnqueuesOnDevicePointers) {
  const Model model = resnet(Everywhere);
  const std::string output = model.graph.outputs[0].name;
  Session session = open(model);
  std::vector<std::unique_ptr<Resident>> tensors;  // Kept, so that each round has new addresses.
  for (const std::uint32_t seed : {1, 2}) {
    const TensorMap feed = random_feed(model, 1, seed);
    const Resident& x = *tensors.emplace_back(std::make_unique<Resident>(backend(), feed.at("x")));
    Resident& y = *tensors.emplace_back(std::make_unique<Resident>(backend(), Tensor(DataType::Float32, {2, 10})));
    session.enqueue({{"x", x.view()}}, {{output, y.view()}}, nullptr);
    expect_close(session.run(feed), {{output, y.read()}}, 200);
  }

  const DeviceTensor x = tensors[0]->view();
  const auto error = [&](const DeviceTensorMap& outputs) {
    return error_of([&] { session.enqueue({{"x", x}}, outputs, nullptr); });
  };
  EXPECT_TRUE(contains(error({}), "needs a tensor for '" + output + "'"));
  EXPECT_TRUE(contains(error({{output, {x.data, {2, 9}}}}), "has the shape 2x10, not 2x9"));
  EXPECT_TRUE(contains(error({{output, {static_cast<char*>(x.data) + 4, {2, 10}}}}), "multiple of 16"));
}

TEST_P(OnDevice, EnqueuesAFallbackOnlyOnTheCpu) {
  const Model model = interrupted(None);
  const TensorMap feed = random_feed(model);
  const TensorMap expected = reference_outputs(model, feed);
  const auto& [output, value] = *expected.begin();
  const Resident x(backend(), feed.at("x"));
  Resident y(backend(), Tensor(value.type(), value.shape()));
  const std::string error =
      error_of([&] { open(model, true).enqueue({{"x", x.view()}}, {{output, y.view()}}, nullptr); });
  if (backend().uses_host_memory()) {
    expect_close(expected, {{output, y.read()}}, 100);
  } else {
    EXPECT_TRUE(contains(error, "runs on the host, because the engine has no kernel for Sin")) << error;
  }
}

TEST_P(OnDevice, ObservesWhatRunReturns) {
  Net net(None);
  const std::string inner = net.add("Relu", {net.layer(net.input("x", {2, 8, 5, 5}), 8, 6, 3)});
  const std::string last = net.layer(inner, 6, 4, 1);
  Session session = open(net.finish({"x", inner, last}), true);
  Histogram expected;
  for (const std::uint32_t seed : {1, 2}) {
    const TensorMap feed = random_feed(session.model(), 1, seed);
    const TensorMap all = session.run(feed);
    add_to_histogram(expected, all.at(inner), 1);
    expect_close({{last, all.at(last)}}, session.observe(feed, {{inner, 1}, {"x"}}), 200);
  }
  const std::map<std::string, Histogram> histograms = session.take_histograms();
  const Histogram& actual = histograms.at(inner);
  EXPECT_TRUE(actual.pages == expected.pages && actual.zeros == expected.zeros &&
              actual.channel_max == expected.channel_max);
  EXPECT_GT(histograms.at("x").max, 1.9F);
  EXPECT_TRUE(session.take_histograms().empty());
  EXPECT_TRUE(contains(error_of([&] { session.observe(random_feed(session.model()), {{"y"}}); }), "not an output"));
}

TEST_P(OnDevice, Benchmarks) {
  const Model model = interrupted(Everywhere);
  const Timing timing = open(model, true).bench(random_feed(model), 0);
  EXPECT_GE(timing.runs, 5);
  EXPECT_TRUE(timing.median_ms > 0 && timing.p99_ms > 0 && timing.memory_mb > 0);
  EXPECT_EQ(timing.transfer_ms > 0, !backend().uses_host_memory());
}

TEST_P(OnDevice, RunsContextsAtTheSameTime) {
  if (GetParam().name == "mock") return;  // It is not thread-safe.
  const Model model = interrupted(Everywhere);
  Session session = open(model, true);
  std::vector<std::future<TensorMap>> results;
  for (const Int batch : {1, 2, 2}) {
    results.push_back(std::async(std::launch::async, [&, batch, context = session.new_context()]() mutable {
      for (std::uint32_t seed = 10; seed < 30; ++seed) context.run(random_feed(model, batch, seed));
      return context.run(random_feed(model, batch));
    }));
  }
  for (std::future<TensorMap>& result : results) {
    const TensorMap actual = result.get();
    expect_close(session.run(random_feed(model, actual.begin()->second.shape()[0])), actual, 200);
  }
}

TEST(Session, MovesOnlyWhatAFallbackNeeds) {
  Mocked mocked(interrupted(Everywhere), {});
  mocked.session.run(random_feed(mocked.session.model()));
  EXPECT_EQ(mocked.device->uploads, 2);
  EXPECT_EQ(mocked.device->downloads, 2);
  const Program& first = mocked.device->programs.at(0);
  EXPECT_EQ(first.buffers[1].bytes, 16 * 5 * 5) << "The tensor should cross in 8 bits.";
}

TEST(Session, LooksUpEmbeddingsAfterTheFallbackThatCountsTheirPositions) {
  Net net(None);
  const std::string ids = net.input("ids", {1, 4}, DataType::Int64);
  const auto embed = [&](const std::string& x) { return net.add("Gather", {net.random_constant({9, 8}, -1, 1), x}); };
  const std::string words = net.add("Tanh", {embed(ids)});
  const std::string sum = net.add("Add", {words, embed(net.add("CumSum", {ids, net.integers({1})}))});
  Mocked mocked(net.finish({net.add("MatMul", {sum, net.weights({8, 8}, 1)})}), {});
  mocked.device->computes = true;
  const TensorMap feed{{"ids", Tensor::from<std::int64_t>({1, 4}, {3, 0, 1, 2})}};
  expect_close(reference_outputs(mocked.session.model(), feed), mocked.session.run(feed), 100);
  ASSERT_EQ(mocked.device->programs.size(), 1);
  const auto gathers = [](const Step& step) { return std::holds_alternative<Gather>(step.operation); };
  EXPECT_EQ(std::ranges::count_if(mocked.device->programs[0].steps, gathers), 2);
}

TEST(Session, PassesTheStreamOnAndCopiesNothing) {
  Mocked mocked(resnet(Everywhere));
  mocked.device->computes = false;
  const std::shared_ptr<void> memory = mocked.device->allocate(1);
  int stream = 0;
  mocked.session.enqueue({{"x", {memory.get(), {2, 3, 24, 24}}}},
                         {{mocked.session.model().graph.outputs[0].name, {memory.get(), {2, 10}}}}, &stream);
  EXPECT_EQ(mocked.device->last_stream, &stream);
  EXPECT_EQ(mocked.device->uploads + mocked.device->downloads, 0);
}

TEST(Session, KeepsOnlyRecentShapesCompiled) {
  Net net(None);
  // No float times this scale is a size that an expression gives, so each length takes a program.
  const std::string scales = net.constant(Tensor::from<float>({3}, {1, 1, 1.7F}));
  Mocked mocked(net.finish({net.add("Resize", {net.input("x", {1, 1, -1}), "", scales})}));
  const auto compilations_after = [&](Int length) {
    mocked.session.run(random_feed(mocked.session.model(), length));
    return mocked.device->programs.size();
  };
  for (Int length = 1; length <= 140; ++length) compilations_after(length);
  EXPECT_EQ(compilations_after(39), 140U);
  EXPECT_EQ(compilations_after(1), 141U);
}

TEST(Session, GivesTheReasonOfABackEndAndNamesTheNodeWhenFallbackIsOff) {
  const auto refuses_pools = [](const Step& step) { return std::holds_alternative<Pooling>(step.operation); };
  Mocked lenient(resnet(Everywhere), {});
  lenient.device->refuses = refuses_pools;
  const TensorMap feed = random_feed(lenient.session.model());
  expect_close(reference_outputs(lenient.session.model(), feed), lenient.session.run(feed), 38);
  EXPECT_EQ(fallback_names(lenient.layers()), (std::vector<std::string>{"MaxPool", "GlobalAveragePool"}));

  Mocked strict(resnet(Everywhere));
  strict.device->refuses = refuses_pools;
  const std::string error = error_of([&] { strict.layers(); });
  EXPECT_TRUE(contains(error, "MaxPool 'MaxPool") && contains(error, "the mock refuses it")) << error;
}

TEST(Session, LeavesFloatWorkOnTheCpuToOnnxRuntime) {
  const Model model = interrupted(None);
  const std::vector<LayerReport> layers = Session(model, kOnCpu).inspect(random_feed(model));
  EXPECT_EQ(fallback_names(layers), (std::vector<std::string>{"Conv", "Sin", "Conv", "Add"}));
  EXPECT_EQ(layers[0].multiply_adds, 16 * 8 * 9 * 25);

  Net net(Everywhere);
  const Model tail =
      net.finish({net.add("Tanh", {net.add("Sin", {net.layer(net.input("x", {1, 8, 4, 4}), 8, 8, 1)})})});
  EXPECT_EQ(fallback_names(Session(tail, kOnCpu).inspect(random_feed(tail))),
            (std::vector<std::string>{"Sin", "Tanh"}));
}

TEST(Session, SumsIntegerProductsExactlyInAFallback) {
  // 255 * 127 twice overflows the 16 bits in which some CPUs add neighbouring products.
  Net net(None);
  const std::string weights = net.constant(Tensor::from({8, 1}, std::vector<std::int8_t>(8, 127)));
  const std::string sum = net.add("MatMulInteger", {net.input("x", {1, 8}, DataType::UInt8), weights});
  Session session(net.finish({sum}, DataType::Int32), kOnCpu);
  const TensorMap outputs = session.run({{"x", Tensor::from({1, 8}, std::vector<std::uint8_t>(8, 255))}});
  EXPECT_EQ(to_integers(outputs.at(sum)), Ints{8 * 255 * 127});
}

TEST(Session, ExplainsBadFeeds) {
  Session session(interrupted(Everywhere), kOnCpu);
  const auto error = [&](const std::string& name, DataType type, const Shape& shape) {
    return error_of([&] { session.run({{name, Tensor(type, shape)}}); });
  };
  EXPECT_TRUE(contains(error("y", DataType::Float32, {1, 8, 5, 5}), "needs a tensor for 'x', but was given 'y'"));
  EXPECT_TRUE(contains(error("x", DataType::Float64, {1, 8, 5, 5}), "input 'x' is float32, not float64"));
  EXPECT_TRUE(contains(error("x", DataType::Float32, {8, 5, 5}), "has the shape ?x8x5x5, not 8x5x5"));
  EXPECT_EQ(error("x", DataType::Float32, {1, 8, 5, 5}), "(no error)");
}

TEST(Devices, ExplainBadNamesAndAMissingGpu) {
  for (const char* name : {"tpu", "cuda:", "cuda:-1", "cuda:1x"}) {
    EXPECT_TRUE(contains(error_of([&] { open_backend({.device = name}); }), "Use cpu, cuda, cuda:N or auto")) << name;
  }
  EXPECT_NE(error_of([] { open_backend({.device = "cuda:999"}); }), "(no error)");
  EXPECT_NE(open_backend({}), nullptr);
}

TEST(EngineFile, KeepsTheModelThePrecisionAndTheKernelChoices) {
  const ScratchFolder folder;
  Mocked built(resnet(Everywhere), {.float_precision = FloatPrecision::Fp16});
  built.layers();
  save_engine(built.session, folder / "a.engine");

  Session opened = open_session(folder / "a.engine", kOnCpu);
  EXPECT_EQ(opened.options().float_precision, FloatPrecision::Fp16);
  EXPECT_EQ(opened.kernel_choices(), built.session.kernel_choices());
  const TensorMap feed = random_feed(opened.model());
  expect_close(Session(built.session.model(), kOnCpu).run(feed), opened.run(feed), 200);

  built.device->tunings = 0;
  Session(opened.model(), opened.options(), built.device, opened.kernel_choices()).run(feed);
  EXPECT_EQ(built.device->tunings, 0);
  const EngineOptions overriding{.device = "cpu", .float_precision = FloatPrecision::Fp32};
  EXPECT_EQ(open_session(folder / "a.engine", overriding).options().float_precision, FloatPrecision::Fp32);
}

TEST(EngineFile, RestoresLargeWeights) {
  const ScratchFolder folder;
  Net net(None);
  const Model model = net.finish({net.weighted("Gemm", net.input("x", {1, 200}), {200, 200})});
  save_engine(Session(model, kOnCpu), folder / "a.engine");
  Session opened = open_session(folder / "a.engine", kOnCpu);
  EXPECT_EQ(opened.model().graph.inputs.size(), 1U);
  expect_close(reference_outputs(model, random_feed(model)), opened.run(random_feed(model)), 100);
}

TEST(EngineFile, OfVersion1StillOpens) {
  // y = x * w + 1, where w is 16384 times 2. It was built with --float fp32.
  Session opened = open_session(source_folder() / "tests/engine/session/version1.engine", kOnCpu);
  const std::vector<float> y = to_floats(opened.run({{"x", Tensor::from<float>({1}, {3})}}).at("y"));
  EXPECT_EQ(y, std::vector<float>(16384, 7));
  EXPECT_EQ(opened.options().float_precision, FloatPrecision::Fp32);
}

TEST(EngineFile, IsRefusedByNameWhenDamaged) {
  const ScratchFolder folder;
  save_engine(Session(interrupted(None), kOnCpu), folder / "good.engine");
  const std::string good(map_file(folder / "good.engine", "engine").text());
  const auto error = [&](const std::string& bytes) {
    write_file(folder / "bad.engine", bytes);
    return error_of([&] { open_session(folder / "bad.engine", kOnCpu); });
  };
  const auto flipped = [&](std::size_t position) {
    return std::string(good).replace(position, 1, 1, static_cast<char>(good[position] ^ 2));
  };
  for (const std::string& bytes : {good.substr(0, 10), good.substr(0, good.size() - 1), flipped(good.size() / 2)}) {
    EXPECT_TRUE(contains(error(bytes), "bad.engine': it is truncated or damaged"));
  }
  EXPECT_TRUE(contains(error(flipped(8)), "format version 3"));
}

TEST(Engine, OpensRunsAndSaves) {
  const ScratchFolder folder;
  Model model = interrupted(Everywhere);
  infer_shapes(model);
  save_model(model, folder / "model.onnx");
  Engine engine(folder / "model.onnx", kOnCpu);
  EXPECT_EQ(engine.inputs().at(0).shape, (Shape{-1, 8, 5, 5}));
  const TensorMap feed = random_feed(model);
  const TensorMap outputs = engine.run(feed);
  EXPECT_TRUE(outputs.contains(engine.outputs().at(0).name));
  expect_close(reference_outputs(model, feed), outputs, 38);

  engine.save(folder / "model.engine");
  Engine context = Engine(folder / "model.engine", kOnCpu).new_context();
  expect_close(outputs, context.run(feed), 200);
}

}  // namespace
}  // namespace octile::testing
