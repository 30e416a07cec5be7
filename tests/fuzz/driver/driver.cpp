// octile-fuzz TARGET FOLDER SECONDS [libFuzzer's flags and files]
// Works in FOLDER, where it writes the seeds into corpus/, and stops after SECONDS of processor time unless that is 0.

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>

#include "core/error.h"
#include "core/text.h"
#include "fuzz/targets/inputs.h"
#include "fuzz/targets/targets.h"

namespace {

using namespace octile;

constexpr const char* kFiles = "files";
const fuzz::FuzzTarget* target = nullptr;
std::int64_t seconds = 0;

void prepare(const std::filesystem::path& folder) {
  std::filesystem::remove_all(folder / kFiles);
  std::filesystem::create_directories(folder / kFiles);
  std::filesystem::create_directories(folder / "corpus");
  // Paths turn up in messages, and with them in what steers the fuzzer.
  std::filesystem::current_path(folder);
  for (int number = 0; const std::string& seed : target->seeds(kFiles)) {
    fuzz::put_file(formatted("corpus/seed-{}", number++), seed);
  }
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer sets these names.
extern "C" {

std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t room);

int LLVMFuzzerInitialize(int* count, char*** arguments) {
  constexpr int kOwnArguments = 3;
  char** words = *arguments;
  try {
    if (*count <= kOwnArguments) fail_input("Usage: octile-fuzz TARGET FOLDER SECONDS [libFuzzer's flags and files]");
    target = &fuzz::fuzz_target(words[1]);
    seconds = parse_integer(words[3]).value_or(0);
    prepare(words[2]);
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    std::exit(2);
  }
  std::copy(words + 1 + kOwnArguments, words + *count, words + 1);
  *count -= kOwnArguments;
  return 0;
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  fuzz::refusal(*target, {reinterpret_cast<const char*>(data), size}, kFiles);
  // libFuzzer's own limit goes by the wall clock. At this signal it prints its statistics and ends in good order.
  if (seconds > 0 && std::clock() / CLOCKS_PER_SEC >= seconds) {
    seconds = 0;
    std::raise(SIGUSR1);
  }
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t room, unsigned seed) {
  const std::optional<std::string> changed =
      target->mutate ? target->mutate({reinterpret_cast<const char*>(data), size}, seed) : std::nullopt;
  if (!changed || changed->empty() || changed->size() > room) return LLVMFuzzerMutate(data, size, room);
  std::ranges::copy(*changed, data);
  return changed->size();
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
