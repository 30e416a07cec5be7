// Preloaded into the program, this library makes one of its system calls go wrong. It counts those that change a file
// or talk to the trainer, and at the one numbered $FAULT_STEP it raises $FAULT_SIGNAL or fails as a full disk does.
// With $FAULT_NO_UNNAMED_FILES, the file system lacks O_TMPFILE.

// The C library's headers would declare the functions below with other names for their parameters.
#include <dlfcn.h>
#include <linux/fcntl.h>
#include <sys/types.h>

#include <cerrno>
#include <cstdlib>

extern "C" int raise(int number);

namespace {

long number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text ? std::strtol(text, nullptr, 10) : 0;
}

template <typename Result, typename... Arguments>
Result call_next(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(::dlsym(RTLD_NEXT, name))(arguments...);
}

template <typename Result, typename... Arguments>
Result step(const char* name, Arguments... arguments) {
  static long steps = 0;  // Only the main thread writes.
  if (++steps == number_in("FAULT_STEP")) {
    const auto signal = static_cast<int>(number_in("FAULT_SIGNAL"));
    errno = ENOSPC;
    if (signal == 0 || raise(signal) != 0) return -1;
  }
  return call_next<Result>(name, arguments...);
}

/// The trainer is to work as usual.
[[gnu::constructor]] void spare_children() { ::unsetenv("LD_PRELOAD"); }

}  // namespace

extern "C" {

ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  return step<ssize_t>("pwrite", file, bytes, count, offset);
}
int fsync(int file) { return step<int>("fsync", file); }
int rename(const char* from, const char* to) { return step<int>("rename", from, to); }
int linkat(int from_folder, const char* from, int to_folder, const char* to, int flags) {
  return step<int>("linkat", from_folder, from, to_folder, to, flags);
}
ssize_t send(int socket, const void* bytes, size_t count, int flags) {
  return step<ssize_t>("send", socket, bytes, count, flags);
}

int open(const char* path, int flags, mode_t mode) {
  if ((flags & O_TMPFILE) != O_TMPFILE || number_in("FAULT_NO_UNNAMED_FILES") == 0)
    return call_next<int>("open", path, flags, mode);
  errno = EOPNOTSUPP;
  return -1;
}

}  // extern "C"
