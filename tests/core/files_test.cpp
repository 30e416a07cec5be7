#include "core/files.h"

#include <gtest/gtest.h>

#include "support/fixtures.h"

namespace octile::testing {
namespace {

TEST(AtomicFile, AnAbandonedWriteLeavesTheOldFileAndNothingElse) {
  const ScratchFolder folder;
  write_file(folder / "a", "old");
  AtomicFile(folder / "a").write("new");
  EXPECT_EQ(map_file(folder / "a", "file").text(), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST(Files, ErrorsNameThePathAndTheCause) {
  const ScratchFolder folder;
  EXPECT_TRUE(contains(error_of([&] { map_file(folder / "gone.onnx", "model"); }), "gone.onnx': No such file"));
  EXPECT_TRUE(contains(error_of([&] { map_file(folder.path(), "model"); }), "not a regular file"));
  EXPECT_TRUE(contains(error_of([&] { write_file(folder / "no/such", "x"); }), "folder that exists"));
}

}  // namespace
}  // namespace octile::testing
