#include "core/json_limits.h"

#include <vector>

#include "core/error.h"

namespace octile {

std::string json_excess(std::string_view text) {
  constexpr std::size_t kMaxDepth = 16;
  constexpr int kMaxKeys = 1000;
  std::vector<int> keys;  // Of each array or object that is open.
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char character = text[i];
    if (quoted) {
      if (character == '\\') ++i;
      quoted = character != '"';
    } else if (character == '"') {
      quoted = true;
    } else if (character == '[' || character == '{') {
      if (keys.size() == kMaxDepth) return formatted("it is nested too deeply (more than {} levels)", kMaxDepth);
      keys.push_back(0);
    } else if (!keys.empty() && (character == ']' || character == '}')) {
      keys.pop_back();
    } else if (!keys.empty() && character == ':' && ++keys.back() > kMaxKeys) {
      return formatted("an object has more than {} keys", kMaxKeys);
    }
  }
  return "";
}

}  // namespace octile
