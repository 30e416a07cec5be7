#pragma once

// Nearly every pass over a graph indexes its names first. The standard containers take a block of the heap for each
// name, and on a large graph following and freeing those blocks costs more than the passes. These take a few arrays.

#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace octile {

/// A set of names that numbers them from 0, in the order in which they were added.
class NameTable {
 public:
  /// The number of `name`, which is added if it is new.
  int add(std::string_view name);
  /// Adds `name`, and returns whether it was new.
  bool insert(std::string_view name);
  /// The number of `name`, or -1.
  [[nodiscard]] int find(std::string_view name) const;
  [[nodiscard]] bool contains(std::string_view name) const { return find(name) >= 0; }
  /// Stale once a name is added.
  [[nodiscard]] std::string_view name(int number) const;
  [[nodiscard]] int size() const { return static_cast<int>(ends_.size()); }

 private:
  struct Slot {
    std::uint32_t hash = 0;
    int number = -1;
  };

  /// Where `name` is, or else the free slot that it would take.
  [[nodiscard]] std::size_t slot_of(std::string_view name, std::uint32_t hash) const;
  void grow();

  std::string text_;               ///< All names, end to end.
  std::vector<std::size_t> ends_;  ///< Of each in `text_`.
  std::vector<Slot> slots_;        ///< A power of two, and at most half full.
};

/// Values by name, which lie in memory in the order in which their names were first used, and never move.
template <typename Value>
class NameMap {
 public:
  /// Adds a default value if there is none.
  Value& operator[](std::string_view name) {
    const int number = names_.add(name);
    if (number / kChunk == std::ssize(chunks_)) chunks_.emplace_back(kChunk);
    std::optional<Value>& value = slot(chunks_, number);
    return value ? *value : value.emplace();
  }

  /// Null if there is none.
  [[nodiscard]] const Value* find(std::string_view name) const {
    const int number = names_.find(name);
    if (number < 0) return nullptr;
    const std::optional<Value>& value = slot(chunks_, number);
    return value ? &*value : nullptr;
  }

  void erase(std::string_view name) {
    if (const int number = names_.find(name); number >= 0) slot(chunks_, number).reset();
  }
  void keep_only(const NameTable& names) {
    for (int number = 0; number < names_.size(); ++number) {
      if (!names.contains(names_.name(number))) slot(chunks_, number).reset();
    }
  }
  void clear() { *this = {}; }

  [[nodiscard]] std::vector<const Value*> values() const {
    std::vector<const Value*> all;
    for (const std::vector<std::optional<Value>>& chunk : chunks_) {
      for (const std::optional<Value>& value : chunk) {
        if (value) all.push_back(&*value);
      }
    }
    return all;
  }

 private:
  static constexpr int kChunk = 16;

  static auto& slot(auto& chunks, int number) { return chunks[number / kChunk][number % kChunk]; }

  NameTable names_;
  std::vector<std::vector<std::optional<Value>>> chunks_;
};

/// A list of values for each number of a NameTable.
template <typename Value>
class ListsByNumber {
 public:
  ListsByNumber() = default;
  /// Each list keeps the order of `entries`, whose numbers are under `count`.
  ListsByNumber(int count, const std::vector<std::pair<int, Value>>& entries)
      : starts_(count + 2), values_(entries.size()) {
    for (const auto& [number, value] : entries) ++starts_[number + 2];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (const auto& [number, value] : entries) values_[starts_[number + 1]++] = value;
  }

  /// Empty for -1.
  [[nodiscard]] std::span<const Value> operator[](int number) const {
    if (number < 0) return {};
    return std::span(values_).subspan(starts_[number], starts_[number + 1] - starts_[number]);
  }

 private:
  std::vector<int> starts_;
  std::vector<Value> values_;
};

}  // namespace octile
