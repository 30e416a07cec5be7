#include "pipeline/samples.h"
#include "program.h"

namespace octile::testing {
namespace {

TEST_F(Program, WrongUsageIsStatus2) {
  expect_failure(2, "", {"quantize", "inspect"});
  expect_failure(2, "quantise", {"no command 'quantise'"});
  expect_failure(2, "eval model.onnx", {"--data", "--help"});
  expect_failure(2, "quantize model.onnx -o q.onnx --rounding gptq", {"--data"});
  expect_failure(2, "bench model.onnx --batch", {"--batch needs a value"});
  expect_failure(2, "bench model.onnx --fast", {"--fast"});
  expect_failure(2, "bench model.onnx --batch 0", {"--batch", "above 0"});
  expect_failure(2, "bench model.onnx --shape x:1by3", {"--shape", "1x3x224x224"});
  expect_failure(2, "bench model.onnx --shape x:1x3x9x9", {"'x'", "1x3x9x9", "?x3x8x8"});
  expect_failure(2, "bench model.onnx --shape 1,3,8,8", {"--shape", "1x3x224x224"});
  expect_failure(2, "run gone.onnx --data data.npz -o out.npy", {"'out.npy' will be an .npz file"});
  expect_failure(2, "bench model.onnx --device tpu", {"tpu", "cuda"});
  expect_failure(2, "bench model.onnx --kernels mmx", {"mmx", "portable"});
  expect_failure(2, "build model.onnx -o m.engine --precision int8", {"model.onnx", "octile quantize"});
}

TEST_F(Program, BadFilesAreStatus2AndLeaveNoOutput) {
  const std::string model = content_of(folder / "model.onnx");
  put(folder / "cut.onnx", model.substr(0, model.size() / 2));
  put(folder / "page.onnx", "<html>Not found</html>");
  std::filesystem::create_directory(folder / "empty");
  save_npz({{"x", counting({2, 3, 9, 9})}}, folder / "wide.npz");
  for (const std::string command : {"run ", "quantize "}) {
    for (const char* bad : {"gone.onnx", "cut.onnx", "page.onnx"})
      expect_failure(2, command + bad + " --data data.npz -o out", {bad});
    expect_failure(2, command + "model.onnx --data empty -o out", {"'empty'", "no samples"});
    expect_failure(2, command + "model.onnx --data wide.npz -o out", {"wide.npz", "2x3x9x9", "?x3x8x8"});
    expect_failure(2, command + "model.onnx --data data.npz -o no/out", {"no/out", "folder that exists"});
  }
  EXPECT_FALSE(std::filesystem::exists(folder / "out"));
  save_npz({{"x", samples}}, folder / "bare.npz");
  expect_failure(2, "eval model.onnx --data bare.npz", {"bare.npz", "no labels", "--reference"});
  expect_failure(2, "eval model.onnx --data data.npz --label-offset 10", {"data.npz[0]", "0 to 9"});
}

TEST_F(Program, AFailingMachineIsStatus3AndKeepsTheEarlierOutput) {
  expect_failure(3, "bench model.onnx --device cuda", {"--device cpu"});
  put(folder / "out", "earlier");
  expect_failure(3, "run model.onnx --data data.npz -o out", {"'out'", "unchanged"}, "ulimit -f 1;");
  expect_failure(3, "build model.onnx -o out", {"'out'", "unchanged"}, "ulimit -f 1;");
  EXPECT_EQ(content_of(folder / "out"), "earlier");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 5) << "no temporary is left";
}

TEST_F(Program, AFlagThatWouldDoNothingIsRefused) {
  expect_failure(2, "bench model.onnx --samples 100", {"--samples needs --data"});
  expect_failure(2, "bench model.onnx --strict=false", {"strict"});
  expect_failure(2, "bench model.onnx --resize 8 --letterbox 8", {"not both"});
  expect_failure(2, "analyze model.onnx model.onnx --data data.npz --float fp16", {"--float"});
  expect_failure(2, "quantize model.onnx --plan p.json --statistics s -o q.onnx", {"--statistics"});
}

TEST_F(Program, APlanWithoutSamplesStillRecordsThePreprocessing) {
  ASSERT_EQ(octile("quantize model.onnx --data data.npz --effort fast -o q.onnx").status, 0);
  ASSERT_EQ(octile("quantize model.onnx --plan q.plan.json --preprocess unit -o again.onnx").status, 0);
  EXPECT_TRUE(contains(load_model(folder / "again.onnx").metadata.at("octile.preprocess"), "divide=255"));
}

TEST_F(Program, BenchDoesNotCountTheStepsOfASequenceAsSamples) {
  for (const bool time_first : {true, false}) {
    ModelBuilder b;
    std::string x = b.input("x", time_first ? Shape{12, 3, 8} : Shape{3, 12, 8});
    x = b.add("MatMul", {b.quantize_dequantize(x, 0.01F), b.random_constant({8, 8})});
    if (!time_first) x = b.add("Transpose", {x}, {{"perm", Ints{1, 0, 2}}});
    x = b.add("LSTM", {x, b.random_constant({1, 16, 8}), b.random_constant({1, 16, 4})},
              {{"hidden_size", std::int64_t{4}}});
    save_model(b.finish({x}), folder / "lstm.onnx");
    EXPECT_EQ(json("bench lstm.onnx --seconds 0.01")["batch"], 3);
  }
}

TEST_F(Program, EveryCommandTakesQLinearOperatorsForQuantized) {
  ASSERT_EQ(octile("quantize model.onnx --data data.npz --effort fast --target ort:qlinear -o q.onnx").status, 0);
  EXPECT_EQ(json("build q.onnx -o q.engine")["precision"], "int8");
  expect_failure(2, "quantize q.onnx --data data.npz -o twice.onnx", {"already quantized"});
  expect_failure(2, "analyze q.onnx q.onnx --data data.npz", {"it is quantized"});
}

TEST_F(Program, EachSampleCountsOnceWhateverTheBatch) {
  save_model(classifier(8), folder / "eight.onnx");
  save_model(classifier(-1, true), folder / "reshape.onnx");
  for (const std::string model : {"model.onnx", "model.onnx --batch 8", "eight.onnx", "reshape.onnx --batch 8"}) {
    const Json result = json("eval " + model + " --data data.npz");
    EXPECT_EQ(result["samples"], 19) << model;
    EXPECT_DOUBLE_EQ(result["top1"], 15.0 / 19) << model;
    EXPECT_EQ(json("run " + model + " --data data.npz -o out.npz")["samples"], 19);
    EXPECT_GT(sqnr_between(logits, load_npz(folder / "out.npz").at(logits_name)), 90) << model;
  }
  EXPECT_DOUBLE_EQ(json("eval model.onnx --data data.npz --reference eight.onnx")["agreement"], 1);
  EXPECT_DOUBLE_EQ(json("eval eight.onnx --data data.npz --reference model.onnx")["agreement"], 1);
}

TEST_F(Program, RunKeepsOutputsOfDifferentShapesApart) {
  ModelBuilder builder;
  const std::string y = builder.add("Neg", {builder.input("x", {-1, -1})});
  save_model(builder.finish({y}), folder / "negate.onnx");
  std::filesystem::create_directory(folder / "feeds");
  for (const int length : {17, 64})
    save_npz({{"x", counting({1, length})}}, folder / ("feeds/" + std::to_string(length) + ".npz"));
  EXPECT_EQ(json("run negate.onnx --data feeds -o out.npz --batch 4")["samples"], 2);
  const TensorMap outputs = load_npz(folder / "out.npz");
  EXPECT_EQ(outputs.at(y + "/0").shape(), (Shape{1, 17}));
  EXPECT_EQ(to_floats(outputs.at(y + "/1")).at(63), -63);
}

TEST_F(Program, ASequenceOutputIsTimedButNotSaved) {
  ModelBuilder builder;
  const std::string y = builder.add("SequenceConstruct", {builder.input("x", {1, 3, 8, 8})});
  Model model = builder.finish({y}, DataType::Unknown);
  infer_shapes(model);
  save_model(model, folder / "list.onnx");
  expect_failure(2, "run list.onnx --data data.npz -o out.npz", {y, "is a sequence"});
  expect_failure(2, "eval list.onnx --data data.npz --reference list.onnx", {y, "is a sequence"});
  EXPECT_GT(json("bench list.onnx --seconds 0.01")["runs"], 0);
}

TEST_F(Program, AStateIsCarriedFromSampleToSample) {
  ModelBuilder builder;
  const std::string x = builder.input("x", {-1, 1});
  const std::string total = builder.add("Add", {x, builder.input("before", {-1, 1})});
  save_model(builder.finish({total}), folder / "sum.onnx");
  save_npz({{"x", counting({4, 1}, 1)}}, folder / "steps.npz");
  const std::string command = "run sum.onnx --data steps.npz -o out.npz --batch 4 --state ";
  EXPECT_EQ(json(command + total + ":before")["samples"], 4);
  EXPECT_EQ(to_floats(load_npz(folder / "out.npz").at(total)), (Floats{1, 3, 6, 10}));
  expect_failure(2, command + "after:before", {"'after'", total});

  const Dataset recorded = open_samples({.path = folder / "steps.npz", .states = {total + ":before"}},
                                        load_model(folder / "sum.onnx"), {.device = "cpu", .threads = 1});
  EXPECT_EQ(to_floats(recorded.read(3).feed.at("before")), Floats{6}) << "calibration may read in any order";
  EXPECT_EQ(to_floats(recorded.read(0).feed.at("before")), Floats{0});
}

TEST_F(Program, AnEngineIsBuiltEvenIfGuessedSizesDoNotFit) {
  ModelBuilder builder;
  const std::string y = builder.add("Reshape", {builder.input("x", {1, -1}), builder.integers({-1, 7})});
  save_model(builder.finish({y}), folder / "sevens.onnx");
  EXPECT_TRUE(json("build sevens.onnx -o m.engine")["tuned_for"].empty());
  EXPECT_EQ(json("bench m.engine --shape 1x14 --seconds 0.01")["inputs"]["x"], Json({1, 14}));
  expect_failure(2, "build sevens.onnx -o m.engine --shape x:1x15", {"sevens.onnx"});
}

TEST_F(Program, MemoryDoesNotGrowWithTheSamples) {
  ModelBuilder builder;
  save_model(builder.finish({builder.add("Neg", {builder.input("x", {1, 1 << 16})})}), folder / "negate.onnx");
  put(folder / "zeros.npy", npy_header(DataType::Float32, {256, 1 << 16}));
  std::filesystem::resize_file(folder / "zeros.npy", 128 + (64 << 20));
  const std::string reuse_freed = "ASAN_OPTIONS=$ASAN_OPTIONS:quarantine_size_mb=0";
  const Outcome few = octile("run negate.onnx --data zeros.npy -o out.npz --threads 1 --samples 32", reuse_freed);
  const Outcome many = octile("run negate.onnx --data zeros.npy -o out.npz --threads 1", reuse_freed);
  ASSERT_EQ(many.status, 0) << many.err;
  EXPECT_LT(many.peak_kilobytes - few.peak_kilobytes, 16 << 10) << "56 MiB more were read, and as many written";
}

TEST_F(Program, QuantizeEvaluateBuildBenchAndInspect) {
  save_npz({{"x", random_tensor(DataType::Float32, {64, 3, 8, 8}, 6)}}, folder / "calibration.npz");
  const Json quantized = json("quantize model.onnx --data calibration.npz --eval-data data.npz -o q.onnx");
  EXPECT_EQ(quantized["samples"], 64);
  EXPECT_GT(quantized["int8_mac_share"], 0.99);
  EXPECT_GT(quantized["outputs"][logits_name]["sqnr_db"], 25);
  EXPECT_DOUBLE_EQ(quantized["evaluation"]["reference_top1"], 15.0 / 19);
  EXPECT_TRUE(std::filesystem::exists(folder / "q.plan.json"));

  EXPECT_EQ(json("build q.onnx -o q.engine --precision int8 --shape x:1..6x3x8x8")["tuned_for"].size(), 4U)
      << "1, 2, 4, 6";
  expect_failure(2, "build q.onnx -o f.engine --precision fp32", {"it is quantized", "--float"});
  const Json evaluated = json("eval q.engine --data data.npz --reference model.onnx --strict");
  const Tensor oracle =
      OrtSession(load_model(folder / "q.onnx"), {.optimize = false}).run({{"x", samples}}).at(logits_name);
  EXPECT_NEAR(evaluated["outputs"][logits_name]["sqnr_db"], sqnr_between(logits, oracle), 0.5);
  EXPECT_GT(evaluated["outputs"][logits_name]["cosine"], 0.99);
  EXPECT_GT(evaluated["agreement"], 0.8);
  EXPECT_GE(evaluated["top5"], evaluated["top1"]);
  EXPECT_NEAR(evaluated["top1_difference"], evaluated["top1"].get<double>() - 15.0 / 19, 1e-12);
  EXPECT_LT(evaluated["top1_difference_interval"][0], evaluated["top1_difference"]);

  const Json timed = json("bench q.engine --batch 4 --seconds 0.01");
  EXPECT_NEAR(timed["samples_per_s"].get<double>() * timed["median_ms"].get<double>(), 4000, 1e-6);
  EXPECT_GE(timed["p99_ms"], timed["median_ms"]);
  EXPECT_GT(timed["memory_mb"], 0);
  const Json inspected = json("inspect q.engine --kernels portable --data data.npz");
  EXPECT_GT(inspected["int8_mac_share"], 0.99);
  for (const char* key : {"name", "nodes", "kernel", "precision", "ms", "fallback", "reason"}) {
    EXPECT_TRUE(inspected["layers"].at(0).contains(key)) << key;
  }
  EXPECT_TRUE(contains(octile("inspect q.onnx").out, "Fallbacks    none"));
}

TEST_F(Program, AnalyzeAndInspectExplainEachLayer) {
  EXPECT_EQ(json("quantize model.onnx --data data.npz -o q.onnx")["files"].back(), "q.report.html");
  const Json layers = json("analyze model.onnx q.onnx --data data.npz")["layers"];
  ASSERT_EQ(layers.size(), 2U);
  EXPECT_GE(layers[0]["error_share"], layers[1]["error_share"]);
  EXPECT_GT(layers[0]["own_sqnr_db"], 30);
  EXPECT_GT(layers[0]["total_sqnr_db"], 30);
  EXPECT_TRUE(contains(octile("analyze model.onnx q.onnx --data data.npz").out, "--keep-float Conv0"));
  expect_failure(2, "analyze model.onnx --data data.npz", {"QUANTIZED"});

  const Json kernels = json("inspect q.onnx --trace trace.json")["layers"];
  const Json events = Json::parse(content_of(folder / "trace.json"))["traceEvents"];
  ASSERT_EQ(events.size(), kernels.size() + 1);
  EXPECT_EQ(events.back()["name"], kernels.back()["name"]);
  EXPECT_DOUBLE_EQ(events[2]["ts"], 1000 * kernels[0]["ms"].get<double>());
  EXPECT_GT(kernels[0]["roofline_share"], 0);
  expect_failure(2, "inspect q.onnx --trace q.onnx", {"overwrite"});
}

TEST_F(Program, InspectReadsTheFilesOfTrtexec) {
  std::filesystem::copy(source_folder() / "tests/analysis/trtexec", folder.path());
  EXPECT_TRUE(
      contains(octile("inspect layers.json --profile profile.json").out, "Conversions  1, in 26.3% of the time"));
  EXPECT_TRUE(json("inspect layers.json")["layers"][0]["ms"].is_null());
  EXPECT_TRUE(contains(octile("inspect profile.json").err, "--profilingVerbosity=detailed"));
  expect_failure(2, "inspect layers.json --trace trace.json", {"--profile"});
  expect_failure(2, "inspect model.onnx --profile profile.json", {"--exportLayerInfo"});
}

TEST_F(Program, ACommandScoresABudgetAndAMissIsStatus1) {
  put(folder / "score.sh",
      R"(echo $OCTILE_PHASE >>phases; grep -q QuantizeLinear "$1" && echo 'mAP 0.5' || echo 'mAP 0.75')");
  const std::string quantize = "quantize model.onnx --data data.npz -o \"it's q.onnx\" ";
  EXPECT_EQ(json(quantize + "--max-drop 0.3 --metric-cmd 'sh score.sh'")["budget"]["drop"], 0.25);
  EXPECT_EQ(content_of(folder / "phases"), "search\nsearch\nconfirm\nconfirm\n");
  const Outcome missed = octile(quantize + "--max-drop 0.1 --metric-cmd 'sh score.sh {model} ignored'");
  EXPECT_EQ(missed.status, 1) << missed.err;
  EXPECT_TRUE(contains(missed.out, "Missed: a loss of 0.25")) << missed.out;

  expect_failure(2, quantize + "--max-drop 1 --metric-cmd false", {"'false' failed"});
  expect_failure(2, quantize + "--max-drop 1 --metric-cmd 'echo no score #'", {"printed 'score'"});
  expect_failure(2, quantize + "--metric sqnr", {"--max-drop"});
  expect_failure(2, quantize + "--max-drop 1%", {"--max-drop", "0.5"});
  expect_failure(2, quantize + "--tune-for tpu", {"tpu", "cuda"});
}

TEST_F(Program, AModelRemembersItsPreprocessingAndWarnsOfOtherData) {
  std::filesystem::copy(fixture("images"), folder / "images");
  std::filesystem::remove(folder / "images/deep.png");  // Its 16 bits have a warning of their own.
  const Outcome quantized = octile("quantize model.onnx --data images --mean '0.5, 0.4, 0.3' --color bgr -o q.onnx");
  ASSERT_EQ(quantized.status, 0) << quantized.err;
  for (const char* part : {"SQNR", "of the multiply-adds", "kB", "q.plan.json"})
    EXPECT_TRUE(contains(quantized.out, part)) << part;

  const std::string command = "eval q.onnx --data images --reference model.onnx";
  const Outcome reused = octile(command);
  EXPECT_TRUE(contains(reused.err, "color=bgr resize=8x8 filter=bilinear divide=255 mean=0.5,0.4,0.3")) << reused.err;
  EXPECT_FALSE(contains(reused.err, "warning"));
  EXPECT_EQ(octile(command + " --quiet").err, "");
  const Outcome raw = octile(command + " --preprocess raw");
  EXPECT_TRUE(contains(raw.err, "other preprocessing") && contains(raw.err, "values are clipped")) << raw.err;
  EXPECT_TRUE(contains(octile(command + " --std 100").err, "of the range"));
}

TEST_F(Program, ACutModelIsComparedWithTheSamePartOfTheReference) {
  const std::string inner = classifier(-1).graph.nodes[1].outputs[0];
  EXPECT_EQ(json("quantize model.onnx --data data.npz -o q.onnx --outputs " + inner)["samples"], 19);
  EXPECT_GT(json("eval q.onnx --data data.npz --reference model.onnx")["outputs"][inner]["sqnr_db"], 25);
}

TEST_F(Program, AModelThatGainsNothingIsStatus1) {
  const Outcome outcome =
      octile("quantize model.onnx --data data.npz -o q.onnx --keep-float op:Conv --keep-float op:MatMul --json");
  EXPECT_EQ(outcome.status, 1) << outcome.err;
  EXPECT_EQ(Json::parse(outcome.out)["passed"], false);
  EXPECT_TRUE(contains(outcome.err, "warning"));
}

TEST_F(Program, ScoresResNet8OnCifarAsOnnxRuntimeDoes) {
  const std::filesystem::path data = external_data_folder();
  if (!std::filesystem::exists(data / "cifar10")) GTEST_SKIP() << data << " is absent";
  const Json result = json("eval " + (data / "models/resnet8_cifar10/model.onnx").string() + " --data " +
                           (data / "cifar10/test_batch.bin").string());
  EXPECT_NEAR(result["top1"], 0.881, 0.0015);
}

}  // namespace
}  // namespace octile::testing
