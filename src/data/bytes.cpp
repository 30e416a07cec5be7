#include "data/bytes.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "core/error.h"

namespace octile {
namespace {

std::string last_system_error() { return std::generic_category().message(errno); }

}  // namespace

class Descriptor {
 public:
  Descriptor(int number, std::string name) : number_(number), name_(std::move(name)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { ::close(number_); }

  void read(std::int64_t offset, std::span<std::byte> into) const {
    while (!into.empty()) {
      const ssize_t count = ::pread(number_, into.data(), into.size(), offset);
      if (count == 0) fail_truncated(name_);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) fail_machine("Cannot read {}: {}. Check the disk.", name_, last_system_error());
      into = into.subspan(count);
      offset += count;
    }
  }

  void append(std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t count = ::write(number_, bytes.data(), bytes.size());
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) {
        fail_machine("Cannot write {}: {}. Free some space, or set TMPDIR to a folder on another disk.", name_,
                     last_system_error());
      }
      bytes = bytes.subspan(count);
    }
  }

 private:
  int number_;
  std::string name_;
};

namespace {

std::unique_ptr<Descriptor> open_temporary() {
  std::error_code error;
  std::string path = (std::filesystem::temp_directory_path(error) / "octile-XXXXXX").string();
  const int number = error ? -1 : ::mkostemp(path.data(), O_CLOEXEC);
  if (number < 0) {
    fail_machine("Cannot make a temporary file: {}. Set TMPDIR to a folder that is writable.",
                 error ? error.message() : last_system_error());
  }
  ::unlink(path.c_str());
  return std::make_unique<Descriptor>(number, formatted("the temporary file '{}'", path));
}

struct SpooledStream {
  std::string name;
  std::int64_t size = 0;
  std::function<std::int64_t(std::span<std::byte>)> next;
  Spool spool;
  std::exception_ptr failure;  ///< A decompressor that failed once cannot be trusted to say so again.
  std::mutex mutex;

  void spool_until(std::int64_t end) {
    constexpr std::int64_t kChunkBytes = 256 << 10;
    std::vector<std::byte> chunk;
    while (spool.size() < end) {
      chunk.resize(std::min(kChunkBytes, size - spool.size()));
      const std::int64_t count = next(chunk);
      if (count == 0) fail_truncated(name);
      spool.append(std::span(chunk).first(count));
      // A decompressor compares its checksum only when asked for more than there is.
      if (spool.size() == size) next(std::span(chunk).first(1));
    }
  }

  void read(std::int64_t offset, std::span<std::byte> into) {
    const std::scoped_lock lock(mutex);
    if (failure) std::rethrow_exception(failure);
    try {
      spool_until(offset + std::ssize(into));
    } catch (const Error&) {
      failure = std::current_exception();
      throw;
    }
    spool.read(offset, into);
  }
};

}  // namespace

void fail_truncated(const std::string& name) {
  fail_input("Cannot read {}: it is truncated. Copy or write it again.", name);
}

Bytes open_bytes(const std::filesystem::path& path) {
  const std::string name = formatted("'{}'", path.string());
  std::error_code error;
  const auto size = static_cast<std::int64_t>(std::filesystem::file_size(path, error));
  const int number = error ? -1 : ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (number < 0) {
    fail_input("Cannot read {}: {}. Check that it is a file and that you may read it.", name,
               error ? error.message() : last_system_error());
  }
  const auto file = std::make_shared<Descriptor>(number, name);
  return {name, size, [file](std::int64_t offset, std::span<std::byte> into) { file->read(offset, into); }};
}

std::string read_text(const Bytes& bytes, std::int64_t offset, std::int64_t count) {
  std::string text(std::max<std::int64_t>(0, std::min(count, bytes.size - offset)), '\0');
  if (!text.empty()) bytes.read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

struct Spool::State {
  std::vector<std::byte> memory;
  std::unique_ptr<Descriptor> file;
  std::int64_t size = 0;
};

Spool::Spool() : state_(std::make_shared<State>()) {}

void Spool::append(std::span<const std::byte> bytes) {
  if (!state_->file && state_->size + std::ssize(bytes) > kMemoryBytes) {
    state_->file = open_temporary();
    state_->file->append(std::exchange(state_->memory, {}));
  }
  if (state_->file) {
    state_->file->append(bytes);
  } else {
    state_->memory.insert(state_->memory.end(), bytes.begin(), bytes.end());
  }
  state_->size += std::ssize(bytes);
}

void Spool::read(std::int64_t offset, std::span<std::byte> into) const {
  if (state_->file) return state_->file->read(offset, into);
  std::copy_n(state_->memory.begin() + offset, into.size(), into.begin());
}

std::int64_t Spool::size() const { return state_->size; }

Bytes Spool::bytes() const {
  return {"a temporary file", size(), [*this](std::int64_t offset, std::span<std::byte> into) { read(offset, into); }};
}

Bytes spooled(std::string name, std::int64_t size, std::function<std::int64_t(std::span<std::byte>)> next) {
  const auto stream = std::make_shared<SpooledStream>();
  stream->name = name;
  stream->size = size;
  stream->next = std::move(next);
  return {std::move(name), size,
          [stream](std::int64_t offset, std::span<std::byte> into) { stream->read(offset, into); }};
}

}  // namespace octile
