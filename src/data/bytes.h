#pragma once

// Bytes that are read in parts. They are copied, not mapped, so that those already used do not stay in memory.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace octile {

struct Bytes {
  std::string name;  ///< For messages, with quotes: "'a.npy'", "'x' in 'a.npz'".
  std::int64_t size = 0;
  /// Fills `into`, which must lie within `size`. Thread-safe.
  std::function<void(std::int64_t offset, std::span<std::byte> into)> read;
};

Bytes open_bytes(const std::filesystem::path& path);

/// Up to `count` bytes from `offset`; fewer at the end.
std::string read_text(const Bytes& bytes, std::int64_t offset, std::int64_t count);

/// Bytes that only grow: in memory while they are few, and then in a temporary file that has no name.
class Spool {
 public:
  static constexpr std::int64_t kMemoryBytes = std::int64_t{4} << 20;

  Spool();

  void append(std::span<const std::byte> bytes);
  /// Thread-safe while nothing is appended.
  void read(std::int64_t offset, std::span<std::byte> into) const;
  [[nodiscard]] std::int64_t size() const;
  /// What it holds now.
  [[nodiscard]] Bytes bytes() const;

 private:
  struct State;
  std::shared_ptr<State> state_;  ///< Copies share it.
};

/// Random access to a stream of at most `size` bytes, such as a decompressor, which is spooled only as far as it is
/// read. `next` fills some of its argument and returns how much: 0 at the end.
Bytes spooled(std::string name, std::int64_t size, std::function<std::int64_t(std::span<std::byte>)> next);

[[noreturn]] void fail_truncated(const std::string& name);

}  // namespace octile
