#pragma once

#include <string_view>

namespace octile {

/// The release of the library that is loaded, such as "0.1.0".
std::string_view version();

}  // namespace octile
