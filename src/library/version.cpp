#include "octile/version.h"

namespace octile {

std::string_view version() { return OCTILE_VERSION; }

}  // namespace octile
