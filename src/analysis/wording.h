#pragma once

// Pieces of text that the report and the command line share.

#include <cstdint>
#include <string>

namespace octile {

/// `text` as one word of a POSIX shell: in single quotes, unless it needs none.
std::string shell_word(const std::string& text);

/// "11.7 MB", "80.2 kB".
std::string size_text(std::int64_t bytes);

}  // namespace octile
