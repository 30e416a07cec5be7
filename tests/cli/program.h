#pragma once

// Runs the real program.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "../data/helpers.h"
#include "core/metrics.h"
#include "engine/ort/ort_session.h"
#include "graph/onnx_io.h"
#include "support/model_builder.h"

namespace octile::testing {

using Json = nlohmann::json;

struct Outcome {
  int status = -1;
  std::string out;
  std::string err;
  int signal = 0;  ///< That ended it.
  long peak_kilobytes = 0;
};

inline Model classifier(std::int64_t batch, bool reshape_fixes_batch = false) {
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
            WIFSIGNALED(status) ? WTERMSIG(status) : 0, usage.ru_maxrss};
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

}  // namespace octile::testing
