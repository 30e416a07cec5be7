#include "core/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <optional>
#include <random>
#include <ranges>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/interruption.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

thread_local FileSet* open_set = nullptr;

std::string system_message(int code) { return std::generic_category().message(code); }

[[noreturn]] void fail_writing(const fs::path& path) {
  const int code = errno;
  if (code == ENOSPC || code == EDQUOT || code == EIO || code == EFBIG) {
    fail_machine("Cannot write '{}': {}. Free some space or choose another disk; any earlier file is unchanged.",
                 path.string(), system_message(code));
  }
  fail_input("Cannot write '{}': {}. Choose a folder that exists and is writable.", path.string(),
             system_message(code));
}

using FileIdentity = std::pair<dev_t, ino_t>;

std::optional<FileIdentity> identity_of(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return std::nullopt;
  return FileIdentity(status.st_dev, status.st_ino);
}

/// Random, because processes in two containers may share both a folder and a number.
fs::path name_beside(const fs::path& path, std::string_view extension) {
  constexpr std::size_t kLongestStem = 200;  // Of the 255 bytes that a name may have.
  const std::string stem = path.filename().string().substr(0, kLongestStem);
  return path.parent_path() / formatted("{}.{:08x}.{}", stem, std::random_device()(), extension);
}

/// The steps of replacing several files. They are undone unless `finish` is reached.
class Replacement {
 public:
  Replacement() = default;
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement() {
    for (const fs::path& path : std::views::reverse(added_)) ::unlink(path.c_str());
    for (const auto& [path, aside] : std::views::reverse(earlier_))
      static_cast<void>(::rename(aside.c_str(), path.c_str()));
  }

  void set_aside(const fs::path& path) {
    fs::path aside = name_beside(path, "old");
    if (::rename(path.c_str(), aside.c_str()) == 0) {
      earlier_.emplace_back(path, std::move(aside));
    } else if (errno != ENOENT) {
      fail_writing(path);
    }
  }

  void added(const fs::path& path) { added_.push_back(path); }

  void finish() {
    added_.clear();
    for (const auto& [path, aside] : std::exchange(earlier_, {})) ::unlink(aside.c_str());
  }

 private:
  std::vector<std::pair<fs::path, fs::path>> earlier_;
  std::vector<fs::path> added_;
};

}  // namespace

MappedFile map_file(const fs::path& path, std::string_view role) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    fail_input("Cannot read the {} '{}': {}. Check the path and its permissions.", role, path.string(),
               system_message(errno));
  }
  struct stat status{};
  const bool regular = ::fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  const auto size = regular ? static_cast<std::size_t>(status.st_size) : 0;
  void* address = size > 0 ? ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, descriptor, 0) : nullptr;
  const int code = errno;
  ::close(descriptor);
  if (!regular)
    fail_input("Cannot read the {} '{}': it is not a regular file. Give a file's path.", role, path.string());
  if (address == MAP_FAILED) {
    fail_machine("Cannot map the {} '{}': {}. Free some memory.", role, path.string(), system_message(code));
  }
  if (size == 0) return {};
  return {.bytes = {static_cast<const std::byte*>(address), size},
          .owner = std::shared_ptr<void>(address, [size](void* start) { ::munmap(start, size); })};
}

class Draft {
 public:
  explicit Draft(fs::path path) : path_(std::move(path)) {
    // Renaming over a folder fails late, and renaming over a device such as /dev/null would replace it.
    struct stat earlier{};
    const bool exists = ::stat(path_.c_str(), &earlier) == 0;
    if (!exists && errno == ENAMETOOLONG) fail_writing(path_);
    if (exists && !S_ISREG(earlier.st_mode)) {
      fail_input("Cannot write '{}': it exists and is not a regular file. Choose another output path.", path_.string());
    }
    if (!open_unnamed()) {
      temporary_.emplace(name_beside(path_, "partial"));
      descriptor_ = ::open(temporary_->path().c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
      if (descriptor_ < 0) fail_writing(path_);
    }
    if (exists) ::fchmod(descriptor_, earlier.st_mode & ACCESSPERMS);  // What was private stays so.
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { ::close(descriptor_); }

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] int descriptor() const { return descriptor_; }

  /// Replaces whatever is at the path, in one step.
  void put_in_place() {
    if (!temporary_) {
      if (link_as(path_)) return;
      if (errno != EEXIST) fail_writing(path_);
      temporary_.emplace(name_beside(path_, "partial"));
      if (!link_as(temporary_->path())) fail_writing(path_);
    }
    if (::rename(temporary_->path().c_str(), path_.c_str()) != 0) fail_writing(path_);
  }

 private:
  /// Only through this can a process without privileges name an unnamed file.
  [[nodiscard]] std::string proc_link() const { return formatted("/proc/self/fd/{}", descriptor_); }

  [[nodiscard]] bool link_as(const fs::path& name) const {
    return ::linkat(AT_FDCWD, proc_link().c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }

  bool open_unnamed() {
    const fs::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
    descriptor_ = ::open(folder.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666);
    if (descriptor_ >= 0 && ::access(proc_link().c_str(), F_OK) != 0) ::close(std::exchange(descriptor_, -1));
    return descriptor_ >= 0;
  }

  fs::path path_;
  std::optional<TemporaryName> temporary_;
  int descriptor_ = -1;
};

AtomicFile::AtomicFile(fs::path path) : draft_(std::make_unique<Draft>(std::move(path))) {}

AtomicFile::~AtomicFile() = default;

void AtomicFile::write_at(std::size_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::pwrite(draft_->descriptor(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno != EINTR) fail_writing(draft_->path());
    if (written <= 0) continue;
    bytes = bytes.subspan(static_cast<std::size_t>(written));
    offset += static_cast<std::size_t>(written);
  }
  size_ = std::max(size_, offset);
}

void AtomicFile::commit() {
  if (::fsync(draft_->descriptor()) != 0) fail_writing(draft_->path());
  FileSet set;
  set.outermost_->drafts_.push_back(std::move(draft_));
  set.outermost_->bytes_ += size_;
  set.publish();
}

void write_file(const fs::path& path, std::string_view content) {
  AtomicFile file(path);
  file.write(content);
  file.commit();
}

FileSet::FileSet() : outermost_(open_set ? open_set : this) { open_set = outermost_; }

FileSet::~FileSet() {
  if (open_set == this) open_set = nullptr;
}

void FileSet::retire(const fs::path& path) { outermost_->retired_.push_back(path); }

void FileSet::publish() {
  if (open_set != this) return;
  open_set = nullptr;
  const Uninterrupted guard;
  if (drafts_.size() == 1 && retired_.empty()) return drafts_.front()->put_in_place();

  // No system call replaces several files, so the earlier ones step aside first. They can then also come back.
  Replacement replacement;
  for (const std::unique_ptr<Draft>& draft : drafts_) replacement.set_aside(draft->path());
  for (const fs::path& path : retired_) replacement.set_aside(path);
  for (const std::unique_ptr<Draft>& draft : std::views::reverse(drafts_)) {
    draft->put_in_place();
    replacement.added(draft->path());
  }
  replacement.finish();
}

void refuse_overwriting(const std::vector<fs::path>& outputs, const std::vector<fs::path>& inputs) {
  std::map<FileIdentity, fs::path> existing;
  for (const fs::path& output : outputs) {
    if (const auto identity = identity_of(output)) existing.emplace(*identity, output);
  }
  for (const fs::path& input : inputs) {
    const auto identity = identity_of(input);
    if (!identity || !existing.contains(*identity)) continue;
    fail_input("Cannot write '{}': that would overwrite the input '{}'. Choose another output path.",
               existing.at(*identity).string(), input.string());
  }
}

}  // namespace octile
