#pragma once

// Each command declares its flags, calls the library and prints the result.

#include <cstdint>

#include "cli/flags.h"

namespace octile::cli {

enum class ExitStatus : std::uint8_t {
  Done = 0,
  Missed = 1,  ///< It ran, but the result is not good enough.
  BadInput = 2,
  MachineFailed = 3,
};

ExitStatus quantize_command(const Invocation& invocation);
ExitStatus build_command(const Invocation& invocation);
ExitStatus run_command(const Invocation& invocation);
ExitStatus eval_command(const Invocation& invocation);
ExitStatus bench_command(const Invocation& invocation);
ExitStatus inspect_command(const Invocation& invocation);
ExitStatus analyze_command(const Invocation& invocation);
ExitStatus lint_command(const Invocation& invocation);
ExitStatus train_command(const Invocation& invocation);
ExitStatus compare_command(const Invocation& invocation);
ExitStatus dipoorlet_command(const Invocation& invocation);

}  // namespace octile::cli
