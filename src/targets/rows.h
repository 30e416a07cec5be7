#pragma once

// One function, in a file of its own, for each row of the table in targets.cpp. `variant` is the text after the colon.

#include <string>

#include "quant/target.h"

namespace octile {

Target octile_target(const std::string& variant);

}  // namespace octile
