#include <gtest/gtest.h>

#include <filesystem>
#include <map>
#include <string>

#include "core/files.h"
#include "core/text.h"
#include "support/fixtures.h"

namespace octile::testing {
namespace {

/// The linker would keep one type's inline functions for both, and say nothing.
TEST(Names, NoTwoHeadersDefineTheSameType) {
  std::map<std::string, std::filesystem::path> homes;
  for (const char* root : {"src", "include"}) {
    for (const std::filesystem::path& file : std::filesystem::recursive_directory_iterator(source_folder() / root)) {
      if (file.extension() != ".h") continue;
      std::string space;
      for (const std::string& line : split(map_file(file, "header").text(), '\n')) {
        const std::vector<std::string> words = split(line.starts_with("enum class") ? line.substr(5) : line, ' ');
        if (words[0] == "namespace" && line.ends_with('{')) space = words[1] + "::";
        if ((words[0] != "struct" && words[0] != "class") || !contains(line, "{")) continue;
        const std::filesystem::path& home = homes.emplace(space + words[1], file).first->second;
        EXPECT_TRUE(home == file || contains(words[1], "<")) << words[1] << " is in " << home << " and in " << file;
      }
    }
  }
  EXPECT_GT(homes.size(), 100);
}

}  // namespace
}  // namespace octile::testing
