// trainer.py with the sources that are installed beside it, as in the wheel and the tarball.

#include <cstdlib>
#include <fstream>
#include <future>

#include "core/error.h"
#include "core/tensors.h"
#include "data/numpy.h"
#include "graph/onnx_io.h"
#include "pipeline/commands/compare.h"
#include "support.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

namespace fs = std::filesystem;

class InstalledTrainer : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!succeeds("python3 -c ''")) GTEST_SKIP() << "There is no python3";
    ASSERT_TRUE(succeeds(formatted("{} --prefix '{}'", OCTILE_INSTALL_TRAINER, (folder / "an install").string())));
    set("OCTILE_TRAINER", sources / "python/octile/trainer.py");
    set("XDG_CACHE_HOME", folder / "cache");
  }

  void TearDown() override {
    for (const auto& [name, value] : before_) value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }

  void set(const char* name, const std::string& value) {
    const char* old = std::getenv(name);
    before_.try_emplace(name, old ? std::optional<std::string>(old) : std::nullopt);
    setenv(name, value.c_str(), 1);
  }

  static bool succeeds(const std::string& command) {
    return std::system((command + " >/dev/null").c_str()) == 0;  // NOLINT(bugprone-command-processor)
  }

  static std::string obstacle() { return train::why_no_trainer().value_or(""); }

  /// A folder that passes for LibTorch until it is compiled against.
  void use_hollow_libtorch() {
    for (const fs::path& file : {folder / "torch/include/ATen/core/Tensor.h", folder / "torch/lib/libtorch_cpu.so"}) {
      fs::create_directories(file.parent_path());
      std::ofstream{file}.flush();
    }
    set("OCTILE_LIBTORCH", folder / "torch");
  }

  ScratchFolder folder;
  fs::path sources = folder / "an install/share/octile/trainer";

 private:
  std::map<std::string, std::optional<std::string>> before_;
};

TEST_F(InstalledTrainer, IsBuiltOnceForProcessesThatStartTogetherAndAgainWhenAHeaderChanges) {
  if (std::string_view(OCTILE_LIBTORCH).empty()) GTEST_SKIP() << "LibTorch is not installed; 'make plugins' adds it";
  set("OCTILE_LIBTORCH", OCTILE_LIBTORCH);
  const fs::path compilations = folder / "compilations";
  set("CXX", formatted(R"(sh -c 'echo >> "{}"; exec "{}" "$@"' sh)", compilations.string(), OCTILE_COMPILER));
  auto other = std::async(std::launch::async, obstacle);
  ASSERT_EQ(obstacle(), "");
  ASSERT_EQ(other.get(), "");
  EXPECT_EQ(fs::file_size(compilations), 1);

  set("CXX", "no-such-compiler");
  {
    train::Trainer trainer(kOneCore);
    trainer.start({model_from_text("(float[2] x) => (float[2] y) { y = Relu(x) }").graph});
    EXPECT_EQ(to_floats(trainer.run({{"x", Tensor::from<float>({2}, {-1, 2})}}, {"y"}).at("y")),
              (std::vector<float>{0, 2}));
  }
  std::ofstream(sources / "include/octile/tensor.h", std::ios::app) << "\n";
  EXPECT_TRUE(contains(obstacle(), "'no-such-compiler', was not found"));
}

TEST_F(InstalledTrainer, EachFailureNamesItsRemedyAndLeavesNoProgram) {
  set("OCTILE_LIBTORCH", folder / "cache");
  EXPECT_TRUE(contains(obstacle(), "Set $OCTILE_LIBTORCH"));
  use_hollow_libtorch();
  set("CXX", "false");
  EXPECT_TRUE(contains(obstacle(), "Install GCC 12"));
  for (const fs::path& file : fs::recursive_directory_iterator(folder / "cache")) {
    EXPECT_FALSE(file.filename() == "octile-trainer" || file.filename().string().starts_with("partial")) << file;
  }
  set("XDG_CACHE_HOME", folder / "torch/lib/libtorch_cpu.so");
  EXPECT_TRUE(contains(obstacle(), "Set $XDG_CACHE_HOME"));
}

TEST_F(InstalledTrainer, JobsThatCanDoWithoutOneSayWhyTheyDid) {
  use_hollow_libtorch();
  set("CXX", "no-such-compiler");
  save_model(residual_network(), folder / "float.onnx");
  save_npz(TensorMap{{"x", random_tensor(DataType::Float32, {40, 3, 8, 8}, 1)}}, folder / "x.npz");
  const DataOptions data{.path = folder / "x.npz"};
  const CompareResult result = compare(folder / "float.onnx", {.data = data,
                                                               .eval_data = data,
                                                               .engine = kOneCore,
                                                               .refinement = {.weight_bits = 4},
                                                               .effort = Effort::Max,
                                                               .seconds = 0.01,
                                                               .folder = folder / "models"});
  EXPECT_EQ(result.models.back().method, "PTQ");
  EXPECT_TRUE(contains(result.notes.back(), "QAT is left out. Cannot set up the trainer: $CXX"));
}

}  // namespace
}  // namespace octile::testing
