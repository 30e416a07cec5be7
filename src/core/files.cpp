#include "core/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace octile {
namespace {

std::string system_message(int code) { return std::generic_category().message(code); }

}  // namespace

MappedFile map_file(const std::filesystem::path& path, std::string_view role) {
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

AtomicFile::AtomicFile(std::filesystem::path path) : path_(std::move(path)), temporary_(path_) {
  // Renaming over a folder fails late, and renaming over a device such as /dev/null would replace it.
  std::error_code ignored;
  if (std::filesystem::exists(path_, ignored) && !std::filesystem::is_regular_file(path_, ignored)) {
    fail_input("Cannot write '{}': it exists and is not a regular file. Choose another output path.", path_.string());
  }
  static std::atomic<int> serial = 0;
  temporary_ += formatted(".{}-{}.partial", ::getpid(), serial.fetch_add(1));
  descriptor_ = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail();
}

AtomicFile::~AtomicFile() {
  if (descriptor_ < 0) return;
  ::close(descriptor_);
  ::unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail();
    if (written > 0) bytes = bytes.subspan(static_cast<std::size_t>(written));
  }
}

void AtomicFile::commit() {
  if (::fsync(descriptor_) != 0 || ::rename(temporary_.c_str(), path_.c_str()) != 0) fail();
  ::close(std::exchange(descriptor_, -1));
}

void AtomicFile::fail() const {
  const int code = errno;
  if (code == ENOSPC || code == EDQUOT || code == EIO || code == EFBIG) {
    fail_machine("Cannot write '{}': {}. Free some space or choose another disk; any earlier file is unchanged.",
                 path_.string(), system_message(code));
  }
  fail_input("Cannot write '{}': {}. Choose a folder that exists and is writable.", path_.string(),
             system_message(code));
}

void write_file(const std::filesystem::path& path, std::string_view content) {
  AtomicFile file(path);
  file.write(content);
  file.commit();
}

}  // namespace octile
