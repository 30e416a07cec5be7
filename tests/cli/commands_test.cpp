// Runs the real program.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "../data/helpers.h"
#include "core/metrics.h"
#include "engine/ort/ort_session.h"
#include "graph/onnx_io.h"
#include "pipeline/samples.h"
#include "support/model_builder.h"

namespace octile::testing {
namespace {

using Json = nlohmann::json;

struct Outcome {
  int status = -1;
  std::string out;
  std::string err;
  long peak_kilobytes = 0;
};

Model classifier(std::int64_t batch, bool reshape_fixes_batch = false) {
  ModelBuilder builder;
  std::string x = builder.add("Relu", {builder.conv(builder.input("x", {batch, 3, 8, 8}), {16, 3, 3, 3})});
  x = builder.add("Reshape", {x, builder.integers({reshape_fixes_batch ? 1 : 0, -1})});
  return builder.finish({builder.add("MatMul", {x, builder.random_constant({16L * 6 * 6, 10})})});
}

/// Works in a folder with model.onnx, and data.npz: 19 samples whose labels the model gets right but for the first 4.
class Program : public ::testing::Test {
 protected:
  void SetUp() override {
    const Model model = classifier(-1);
    save_model(model, folder / "model.onnx");
    logits_name = model.graph.outputs[0].name;
    logits = OrtSession(model, {.threads = 1, .optimize = false}).run({{"x", samples}}).at(logits_name);
    Numbers labels;
    for (int i = 0; i < 19; ++i)
      labels.push_back((top_class(logits.values<float>().subspan(i * 10, 10)) + (i < 4 ? 1 : 0)) % 10);
    save_npz({{"x", samples}, {"labels", Tensor::from({19}, labels)}}, folder / "data.npz");
  }

  /// `setup` is shell code that runs first.
  [[nodiscard]] Outcome octile(const std::string& arguments, const std::string& setup = "") const {
    const std::string command = "cd '" + folder.path().string() + "'; exec >.out 2>.err; " + setup +
                                " CUDA_VISIBLE_DEVICES= exec '" OCTILE_PROGRAM "' " + arguments;
    const pid_t child = ::fork();
    if (child == 0) ::_exit(::execl("/bin/sh", "sh", "-c", command.c_str(), nullptr));
    int status = 0;
    rusage usage{};
    ::wait4(child, &status, 0, &usage);
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, content_of(folder / ".out"), content_of(folder / ".err"),
            usage.ru_maxrss};
  }

  [[nodiscard]] Json json(const std::string& arguments) const {
    const Outcome outcome = octile(arguments + " --json --threads 1");
    EXPECT_EQ(outcome.status, 0) << arguments << '\n' << outcome.err;
    return Json::parse(outcome.out);
  }

  void expect_failure(int status, const std::string& arguments, const std::vector<std::string>& parts,
                      const std::string& setup = "") const {
    const Outcome outcome = octile(arguments, setup);
    EXPECT_EQ(outcome.status, status) << arguments << '\n' << outcome.err;
    EXPECT_EQ(outcome.out, "") << arguments;
    for (const std::string& part : parts)
      EXPECT_TRUE(contains(outcome.err, part)) << "No '" << part << "' in: " << outcome.err;
  }

  ScratchFolder folder;
  Tensor samples = random_tensor(DataType::Float32, {19, 3, 8, 8}, 5);
  std::string logits_name;
  Tensor logits;
};

TEST_F(Program, EveryFlagInTheHelpIsInTheManual) {
  std::string manual;
  for (const char* page : {"commands.md", "data.md", "training.md"})
    manual += content_of(source_folder() / "docs" / page);
  EXPECT_TRUE(octile("--version").out.starts_with("octile 0."));
  for (const std::string command :
       {"quantize", "build", "run", "eval", "bench", "inspect", "analyze", "lint", "train", "compare"}) {
    const Outcome help = octile(command + " --help");
    EXPECT_EQ(help.status, 0);
    EXPECT_TRUE(contains(help.out, "--device")) << command;
    for (std::size_t at = help.out.find("--"); at != std::string::npos; at = help.out.find("--", at + 2)) {
      const std::string flag = help.out.substr(at, help.out.find_first_of(" ,;)'\n", at) - at);
      EXPECT_TRUE(contains(manual, '`' + flag)) << flag;
    }
  }
}

TEST_F(Program, WrongUsageIsStatus2) {
  expect_failure(2, "", {"quantize", "inspect"});
  expect_failure(2, "quantise", {"no command 'quantise'"});
  expect_failure(2, "eval model.onnx", {"--data", "--help"});
  expect_failure(2, "quantize model.onnx -o q.onnx", {"--data"});
  expect_failure(2, "bench model.onnx --batch", {"--batch needs a value"});
  expect_failure(2, "bench model.onnx --fast", {"--fast"});
  expect_failure(2, "bench model.onnx --batch 0", {"--batch", "above 0"});
  expect_failure(2, "bench model.onnx --shape x:1by3", {"--shape", "1x3x224x224"});
  expect_failure(2, "bench model.onnx --shape x:1x3x9x9", {"'x'", "1x3x9x9", "?x3x8x8"});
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

TEST_F(Program, AnOutputNeverReplacesAnInput) {
  std::filesystem::create_symlink("model.onnx", folder / "link.onnx");
  std::filesystem::create_directory(folder / "feeds");
  std::filesystem::copy_file(folder / "data.npz", folder / "feeds/0.npz");
  const std::string model = content_of(folder / "model.onnx");
  expect_failure(2, "quantize link.onnx --data data.npz -o model.onnx", {"overwrite"});
  expect_failure(2, "build model.onnx -o ./model.onnx", {"overwrite"});
  expect_failure(2, "run model.onnx --data data.npz -o data.npz", {"overwrite"});
  for (const std::string command : {"run", "quantize", "build"}) {
    expect_failure(2, command + " model.onnx --data feeds -o feeds/0.npz", {"feeds/0.npz", "Choose another"});
  }
  EXPECT_EQ(content_of(folder / "model.onnx"), model);
  EXPECT_EQ(content_of(folder / "feeds/0.npz"), content_of(folder / "data.npz"));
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
  const Outcome few = octile("run negate.onnx --data zeros.npy -o out.npz --threads 1 --samples 32");
  const Outcome many = octile("run negate.onnx --data zeros.npy -o out.npz --threads 1");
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
