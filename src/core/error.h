#pragma once

#include <format>
#include <string>
#include <string_view>

#include "octile/error.h"

namespace octile {

std::string format_erased(std::string_view pattern, std::format_args arguments);

/// std::format, with the formatting code compiled once instead of in every file that calls it.
template <typename... Arguments>
std::string formatted(std::format_string<const Arguments&...> pattern, const Arguments&... arguments) {
  return format_erased(pattern.get(), std::make_format_args(arguments...));
}

/// Rejects what the user gave. Say what, why and how to fix it: "Cannot read 'a.onnx': it is empty. Export it again."
template <typename... Arguments>
[[noreturn]] void fail_input(std::format_string<const Arguments&...> pattern, const Arguments&... arguments) {
  throw Error(Error::Kind::BadInput, formatted(pattern, arguments...));
}

/// Reports that memory, disk or device failed.
template <typename... Arguments>
[[noreturn]] void fail_machine(std::format_string<const Arguments&...> pattern, const Arguments&... arguments) {
  throw Error(Error::Kind::Machine, formatted(pattern, arguments...));
}

}  // namespace octile
