// `file label` lists, as scripts and spreadsheets write them.

#include <algorithm>
#include <optional>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "data/listing.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSeparators = " \t,;|\"'";

struct Row {
  std::int64_t line = 0;
  std::string file;
  std::string label;
};

/// Splits after the file's extension, since a name may hold any separator. Nothing if the line names no file.
std::optional<Row> parse_row(std::string_view text, std::int64_t line) {
  for (std::size_t end = text.size(); end > 0; --end) {
    if (end < text.size() && kSeparators.find(text[end]) == std::string_view::npos) continue;
    if (kind_of(text.substr(0, end)) == FileKind::Other) continue;
    return Row{line, std::string(trimmed(text.substr(0, end), " \t,;|\"")),
               std::string(trimmed(text.substr(end), kSeparators))};
  }
  return std::nullopt;
}

std::vector<Row> parse_rows(const fs::path& list) {
  std::vector<Row> rows;
  std::int64_t line = 0;
  for (const std::string& whole : load_lines(list)) {
    ++line;
    const std::string_view text = trimmed(whole, kSeparators);
    if (text.empty() || text.starts_with("# ")) continue;
    if (std::optional<Row> row = parse_row(trimmed(whole), line)) {
      rows.push_back(std::move(*row));
    } else if (!rows.empty() && !text.starts_with('#')) {  // Titles and a header come before the first sample.
      fail_input(
          "Cannot read the list '{}': line {} is '{}', which names no image or NumPy file. Write each line as "
          "'name.jpg 3'.",
          list.string(), line, text.substr(0, 100));
    }
  }
  if (rows.empty()) {
    fail_input(
        "The list '{}' names no samples. Write each line as 'name.jpg 3', with the file's extension; or give "
        "a folder of images, .npy or .npz.",
        list.string());
  }
  return rows;
}

std::string find_file(const Row& row, const fs::path& list, const std::vector<fs::path>& folders) {
  std::string with_slashes = row.file;
  std::ranges::replace(with_slashes, '\\', '/');
  std::vector<std::string> tried;
  for (const fs::path& folder : folders) {
    for (const std::string& name : {row.file, with_slashes}) {
      std::error_code ignored;
      if (fs::exists(folder / name, ignored)) return (folder / name).string();
    }
    tried.push_back(formatted("'{}'", folder.empty() ? "." : folder.string()));
  }
  fail_input("Cannot find '{}', from line {} of '{}', in {}. Each line must start with the path of a file.", row.file,
             row.line, list.string(), joined(tried, " or "));
}

/// None if no row has a class index: names or captions do not stop calibration.
Labels labels_of(const std::vector<Row>& rows, const fs::path& list) {
  const auto is_labelled = [](const Row& row) { return parse_label(row.label).has_value(); };
  const auto odd = std::ranges::find_if_not(rows, is_labelled);
  if (odd == rows.end()) {
    Labels labels(rows.size());
    std::ranges::transform(rows, labels.begin(), [](const Row& row) { return *parse_label(row.label); });
    return labels;
  }
  const std::string problem = formatted("line {} has {} after the file's name, not one class index", odd->line,
                                        odd->label.empty() ? "nothing" : "'" + odd->label + "'");
  if (std::ranges::any_of(rows, is_labelled)) {
    fail_input("Cannot read the labels in '{}': {}. Label every line or none.", list.string(), problem);
  }
  if (!odd->label.empty()) warn("Taking no labels from '{}': {}.", list.string(), problem);
  return {};
}

}  // namespace

Listing read_list(const fs::path& list, const fs::path& folder) {
  const std::vector<Row> rows = parse_rows(list);
  std::vector<fs::path> folders{folder};
  // The folder of the same stem goes first: train/1.jpg and val/1.jpg may both lie beside some other 1.jpg.
  if (folder.empty()) folders = {list.parent_path() / list.stem(), list.parent_path()};
  Listing listing{.labels = labels_of(rows, list)};
  for (const Row& row : rows) listing.files.push_back(find_file(row, list, folders));
  return listing;
}

}  // namespace octile
