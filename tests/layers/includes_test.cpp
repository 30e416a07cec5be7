// Holds the sources to the layering of docs/architecture.md.

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "support/fixtures.h"

namespace octile::testing {
namespace {

/// A folder may include from itself and from lower rows.
const std::map<std::string, int> kRows{
    {"include/octile/", 0}, {"src/core/", 1},       {"src/graph/", 2},   {"src/data/", 2},     {"src/engine/", 3},
    {"src/quant/", 4},      {"src/generation/", 4}, {"src/targets/", 5}, {"src/analysis/", 6}, {"src/train/", 5},
    {"src/cluster/", 5},    {"src/pipeline/", 7},   {"src/cli/", 8},     {"src/library/", 8},  {"src/provider/", 8},
};

/// Headers from outside the project, by the start of their names, and the folders that may include them.
struct Library {
  std::vector<std::string_view> headers;
  std::vector<std::string_view> folders;
};

const std::vector<Library> kLibraries{
    {{"sys/", "dlfcn.h", "fcntl.h", "link.h", "malloc.h", "pthread.h", "sched.h", "spawn.h", "unistd.h"}, {"src/"}},
    {{"nlohmann/"}, {"src/"}},
    {{"indicators/", "xxhash.h"}, {"src/core/"}},
    {{"onnx/", "google/protobuf/"}, {"src/graph/"}},
    {{"jpeglib.h", "jerror.h", "turbojpeg.h", "png.h", "zip.h", "zlib.h"}, {"src/data/"}},
    {{"immintrin.h", "cpuid.h"}, {"src/engine/cpu/"}},
    {{"cuda", "cooperative_groups", "nvtx3/"}, {"src/engine/cuda/"}},
    {{"onnxruntime"}, {"src/engine/ort/"}},
    {{"ATen/", "c10/", "torch/"}, {"src/train/", "include/octile/torch.h"}},
    {{"netinet/in.h"}, {"src/train/"}},
    {{"fmt/format.h"}, {"src/train/torch/fallback/"}},
    {{"cuda_runtime_api.h"}, {"include/octile/tensorrt.h"}},
    {{"mpi.h"}, {"src/cluster/"}},
    {{"CLI/", "mimalloc.h"}, {"src/cli/"}},
};

bool starts_with_any(std::string_view text, const std::vector<std::string_view>& prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return text.starts_with(prefix); });
}

auto row_of(const std::string& file) {
  return std::ranges::find_if(kRows, [&](const auto& row) { return file.starts_with(row.first); });
}

bool may_include_own(const std::string& file, const std::string& header) {
  const auto user = row_of(file);
  const auto used = row_of((header.starts_with("octile/") ? "include/" : "src/") + header);
  if (user == kRows.end() || used == kRows.end() || contains(header, "..")) return false;
  return used == user || used->second < user->second;
}

bool may_include_outside(const std::string& file, const std::string& header) {
  const bool standard = std::ranges::all_of(header, [](char c) { return c == '_' || (c >= 'a' && c <= 'z'); });
  return standard || std::ranges::any_of(kLibraries, [&](const Library& library) {
           return starts_with_any(header, library.headers) && starts_with_any(file, library.folders);
         });
}

/// Whether `file`, a path from the root of the checkout, may hold the #include line `directive`.
bool may_include(const std::string& file, const std::string& directive) {
  const std::size_t open = directive.find_first_of("\"<");
  if (open == std::string::npos) return false;
  const std::string header = directive.substr(open + 1, directive.find_first_of("\">", open + 1) - open - 1);
  return directive[open] == '"' ? may_include_own(file, header) : may_include_outside(file, header);
}

TEST(Layers, RulesAllowOnlyLowerRowsAndListedLibraries) {
  EXPECT_TRUE(may_include("src/quant/plan.cpp", R"(#include "graph/graph.h")"));
  EXPECT_TRUE(may_include("src/quant/plan.cpp", R"(#include "quant/plan.h")"));
  EXPECT_TRUE(may_include("include/octile/tensor.h", "#include <string_view>"));
  EXPECT_TRUE(may_include("src/data/png.cpp", "#include <png.h>"));

  EXPECT_FALSE(may_include("src/engine/session.cpp", R"(#include "quant/plan.h")"));
  EXPECT_FALSE(may_include("src/engine/session.cpp", R"(#include "engine/../quant/plan.h")"));
  EXPECT_FALSE(may_include("src/data/dataset.cpp", R"(#include "graph/graph.h")"));
  EXPECT_FALSE(may_include("include/octile/engine.h", R"(#include "core/error.h")"));
  EXPECT_FALSE(may_include("include/octile/engine.h", "#include <nlohmann/json.hpp>"));
  EXPECT_FALSE(may_include("src/quant/plan.cpp", "#include <onnx/onnx_pb.h>"));
  EXPECT_FALSE(may_include("src/quant/plan.cpp", R"(#include "onnx/onnx_pb.h")"));
  EXPECT_FALSE(may_include("src/core/files.cpp", "#include <boost/any.hpp>"));
}

TEST(Layers, EverySourceFollowsTheRules) {
  int directives = 0;
  for (const char* top : {"include", "src"}) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(source_folder() / top)) {
      if (!entry.is_regular_file()) continue;
      const std::string file = entry.path().lexically_relative(source_folder()).string();
      std::ifstream lines(entry.path());
      for (std::string line; std::getline(lines, line);) {
        if (!line.starts_with("#include")) continue;
        ++directives;
        EXPECT_TRUE(may_include(file, line)) << file << " may not have " << line;
      }
    }
  }
  EXPECT_GT(directives, 0);
}

}  // namespace
}  // namespace octile::testing
