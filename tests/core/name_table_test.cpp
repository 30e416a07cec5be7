#include "core/name_table.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

namespace octile {
namespace {

TEST(NameTable, NumbersNamesAsAMapWould) {
  std::mt19937 random(1);
  NameTable table;
  std::map<std::string, int> expected;
  // Short words of three letters repeat, and are often the start of another or empty.
  for (int i = 0; i < 20000; ++i) {
    std::string name(random() % 10, ' ');
    for (char& letter : name) letter = static_cast<char>(random() % 3);
    ASSERT_EQ(table.find(name), expected.contains(name) ? expected.at(name) : -1);
    const auto [entry, is_new] = expected.emplace(name, expected.size());
    ASSERT_EQ(table.insert(name), is_new);
    ASSERT_EQ(table.add(name), entry->second);
  }
  EXPECT_EQ(table.size(), std::ssize(expected));
}

TEST(NameMap, KeepsValuesInPlaceAndForgetsThoseErased) {
  NameMap<int> map;
  const int& first = map["0"];
  for (int i = 0; i < 100; ++i) map[std::to_string(i)] = i + 1;
  EXPECT_EQ(map.find("0"), &first);
  EXPECT_EQ(map.find("100"), nullptr);

  NameTable kept;
  for (const char* name : {"99", "7", "8", "absent"}) kept.add(name);
  NameMap<int> copy = map;
  copy.keep_only(kept);
  copy.erase("8");
  EXPECT_EQ(copy.find("8"), nullptr);
  EXPECT_EQ(copy["50"], 0);
  std::vector<int> left;
  for (const int* value : copy.values()) left.push_back(*value);
  EXPECT_EQ(left, (std::vector{8, 0, 100}));
  EXPECT_EQ(map.values().size(), 100U);
}

TEST(ListsByNumber, KeepsTheOrderWithinEachList) {
  const ListsByNumber<char> lists(4, {{2, 'c'}, {0, 'x'}, {2, 'a'}, {2, 'b'}});
  for (int number = -1; const std::string_view expected : {"", "x", "", "cab", ""}) {
    EXPECT_TRUE(std::ranges::equal(lists[number], expected)) << number;
    ++number;
  }
}

}  // namespace
}  // namespace octile
