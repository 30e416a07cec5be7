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

TEST(FileSet, HoldsBackItsFilesAndThoseOfSetsWithinIt) {
  const ScratchFolder folder;
  for (const bool publishes : {false, true}) {
    write_file(folder / "a", "old");
    write_file(folder / "stale", "old");
    {
      FileSet outer;
      write_file(folder / "a", "new");
      FileSet inner;
      write_file(folder / "b", "more");
      inner.retire(folder / "stale");
      inner.publish();
      EXPECT_FALSE(std::filesystem::exists(folder / "b"));
      EXPECT_EQ(outer.bytes(), 7);
      if (publishes) outer.publish();
    }
    EXPECT_EQ(map_file(folder / "a", "file").text(), publishes ? "new" : "old");
    EXPECT_TRUE(std::filesystem::exists(folder / (publishes ? "b" : "stale")));
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 2);
  }
}

TEST(AtomicFile, ReplacesAFileWithTheLongestName) {
  const ScratchFolder folder;
  const std::string name(255, 'n');
  write_file(folder / name, "old");
  write_file(folder / name, "new");
  EXPECT_EQ(map_file(folder / name, "file").text(), "new");
  EXPECT_TRUE(contains(error_of([&] { AtomicFile(folder / (name + 'n')); }), "name too long"));
}

TEST(Files, ErrorsNameThePathAndTheCause) {
  const ScratchFolder folder;
  EXPECT_TRUE(contains(error_of([&] { map_file(folder / "gone.onnx", "model"); }), "gone.onnx': No such file"));
  EXPECT_TRUE(contains(error_of([&] { map_file(folder.path(), "model"); }), "not a regular file"));
  EXPECT_TRUE(contains(error_of([&] { write_file(folder / "no/such", "x"); }), "folder that exists"));
}

}  // namespace
}  // namespace octile::testing
