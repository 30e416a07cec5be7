#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace octile {

/// A file's bytes, mapped copy-on-write. They stay valid while any copy of `owner` lives.
struct MappedFile {
  std::span<const std::byte> bytes;
  std::shared_ptr<void> owner;

  [[nodiscard]] std::string_view text() const { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }
};

/// Maps a regular file. `role` says what it should be ("model", "image") in the error for a missing or unreadable one.
MappedFile map_file(const std::filesystem::path& path, std::string_view role);

/// What is to take a path's place, written out but not yet there.
class Draft;

/// A file that appears whole or not at all. Until `commit` it has no name, so that even a kill leaves nothing behind;
/// on a file system that cannot do that, such as NFS, it is a temporary beside `path`.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes) { write_at(size_, bytes); }
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void write_at(std::size_t offset, std::span<const std::byte> bytes);
  [[nodiscard]] std::size_t size() const { return size_; }
  /// The last call. The file appears now, or with the FileSet that this thread has open.
  void commit();

 private:
  std::unique_ptr<Draft> draft_;
  std::size_t size_ = 0;
};

void write_file(const std::filesystem::path& path, std::string_view content);

/// Files that belong together. While a set is open, what its thread commits is held back until `publish`, and dropped
/// if that is never reached. A set that is opened within another is part of it.
class FileSet {
 public:
  FileSet();
  FileSet(const FileSet&) = delete;
  FileSet& operator=(const FileSet&) = delete;
  ~FileSet();

  /// An earlier file that would no longer fit the others, and goes when they are replaced.
  void retire(const std::filesystem::path& path);
  /// Of the files so far.
  [[nodiscard]] std::size_t bytes() const { return outermost_->bytes_; }
  /// Replaces all the files or, if it throws, none. Old and new ones are never there together, and the one that was
  /// committed first is there only with all of its own.
  void publish();

 private:
  friend class AtomicFile;

  FileSet* outermost_;
  std::vector<std::unique_ptr<Draft>> drafts_;
  std::vector<std::filesystem::path> retired_;
  std::size_t bytes_ = 0;
};

/// Fails if an output and an input are one file, under whatever names.
void refuse_overwriting(const std::vector<std::filesystem::path>& outputs,
                        const std::vector<std::filesystem::path>& inputs);

}  // namespace octile
