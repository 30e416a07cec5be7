#include "graph/model_files.h"

#include <cstdint>
#include <set>
#include <string_view>

#include "core/files.h"

namespace octile {
namespace {

/// Takes a protobuf string off the front of `bytes`. No path needs more than two bytes for its length.
std::string_view leading_string(std::string_view bytes) {
  if (bytes.size() < 2) return {};
  const auto low = static_cast<std::uint8_t>(bytes[0]);
  if (low < 0x80) return bytes.substr(1, low);
  return bytes.substr(2, (low & 0x7FU) + 0x80U * static_cast<std::uint8_t>(bytes[1]));
}

}  // namespace

std::vector<std::filesystem::path> model_files(const std::filesystem::path& model) {
  std::vector<std::filesystem::path> files{model};
  if (std::error_code ignored; !std::filesystem::is_regular_file(model, ignored)) return files;
  // An entry with the key "location", up to its value. Looking for these bytes finds a tensor wherever it is nested,
  // and copies no weights.
  constexpr std::string_view kEntry = "\n\blocation\x12";
  const MappedFile file = map_file(model, "model");
  const std::string_view bytes = file.text();
  std::set<std::string_view> locations;
  for (std::size_t at = bytes.find(kEntry); at != std::string_view::npos; at = bytes.find(kEntry, at + 1))
    locations.insert(leading_string(bytes.substr(at + kEntry.size())));
  for (const std::string_view location : locations)
    files.push_back(model.parent_path() / std::filesystem::path(location).lexically_normal());
  return files;
}

}  // namespace octile
