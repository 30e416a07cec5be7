#pragma once

#include <string>
#include <string_view>

namespace octile {

/// Which limit of docs/formats.md a JSON text passes, as in "it is nested too deeply"; empty if none. Ask before
/// parsing: the library copies values by recursion, and searches ordered keys one by one.
std::string json_excess(std::string_view text);

}  // namespace octile
