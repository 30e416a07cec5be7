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
  constexpr std::size_t kLongestExtension = 5;  // With its dot. Looking back further would take quadratic time.
  for (std::size_t end = text.size(); end > 0; --end) {
    if (end < text.size() && kSeparators.find(text[end]) == std::string_view::npos) continue;
    const std::size_t length = std::min(end, kLongestExtension);
    if (kind_of(text.substr(end - length, length)) == FileKind::Other) continue;
    return Row{line, std::string(trimmed(text.substr(0, end), " \t,;|\"")),
               std::string(trimmed(text.substr(end), kSeparators))};
  }
  return std::nullopt;
}

/// The cells of a CSV line, without their quotes.
std::vector<std::string> cells_of(std::string_view text, char delimiter) {
  std::vector<std::string> cells(1);
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      quoted = !quoted;
      if (quoted && i > 0 && text[i - 1] == '"') cells.back() += '"';
    } else if (text[i] == delimiter && !quoted) {
      cells.emplace_back();
    } else {
      cells.back() += text[i];
    }
  }
  for (std::string& cell : cells) cell = std::string(trimmed(cell));
  return cells;
}

/// A header that says which column has the labels, so that the columns may be many and in any order.
struct Header {
  char delimiter = ',';
  std::size_t columns = 0;
  std::size_t label_column = 0;

  /// Nothing if the line does not have the header's columns, or names no file.
  [[nodiscard]] std::optional<Row> parse(std::string_view text, std::int64_t line) const {
    const std::vector<std::string> cells = cells_of(text, delimiter);
    const auto file =
        std::ranges::find_if(cells, [](const std::string& cell) { return kind_of(cell) != FileKind::Other; });
    if (cells.size() != columns || file == cells.end()) return std::nullopt;
    return Row{line, *file, cells[label_column]};
  }
};

std::optional<Header> parse_header(std::string_view text) {
  for (const char* title : {"label_id", "class_id", "class_index", "label", "labels", "target", "class", "y"}) {
    for (const char delimiter : {',', ';', '\t'}) {
      const std::vector<std::string> cells = cells_of(lower_case(text), delimiter);
      const std::size_t column = std::ranges::find(cells, title) - cells.begin();
      if (cells.size() > 1 && column < cells.size()) return Header{delimiter, cells.size(), column};
    }
  }
  return std::nullopt;
}

[[noreturn]] void fail_line(const fs::path& list, std::int64_t line, std::string_view text) {
  fail_input(
      "Cannot read the list '{}': line {} is '{}', which names no image or NumPy file. Write each line as "
      "'name.jpg 3'.",
      list.string(), line, text.substr(0, 100));
}

std::vector<Row> parse_rows(const fs::path& list) {
  const std::vector<std::string> lines = load_lines(list);
  std::vector<Row> rows;
  std::optional<Header> header;
  std::string_view previous;
  for (std::int64_t line = 1; line <= std::ssize(lines); ++line) {
    const std::string& whole = lines[line - 1];
    const std::string_view text = trimmed(whole, kSeparators);
    std::optional<Row> row = header ? header->parse(whole, line) : std::nullopt;
    if (!row) row = parse_row(trimmed(whole), line);
    if (text.empty() || text.starts_with("# ") || (!row && text.starts_with('#'))) {
      previous = {};
    } else if (row) {
      // Titles and a header come before the first sample, but a line that ends in a label is a broken sample.
      if (parse_label(previous.substr(previous.find_last_of(kSeparators) + 1))) fail_line(list, line - 1, previous);
      previous = {};
      rows.push_back(std::move(*row));
    } else {
      if (!rows.empty()) fail_line(list, line, text);
      header = parse_header(whole);
      previous = text;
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
  fail_input(
      "Cannot find '{}', from line {} of '{}', in {}. Start each line with a file's path, or add a header that has a "
      "'label' column.",
      row.file, row.line, list.string(), joined(tried, " or "));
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

std::vector<std::string> files_of(const std::vector<Row>& rows, const fs::path& list, const fs::path& folder) {
  std::vector<fs::path> folders{folder};
  // The folder of the same stem goes first: train/1.jpg and val/1.jpg may both lie beside some other 1.jpg.
  if (folder.empty()) folders = {list.parent_path() / list.stem(), list.parent_path()};
  std::vector<std::string> files(rows.size());
  std::ranges::transform(rows, files.begin(), [&](const Row& row) { return find_file(row, list, folders); });
  return files;
}

}  // namespace

Listing read_list(const fs::path& list, const fs::path& folder) {
  const std::vector<Row> rows = parse_rows(list);
  Listing listing{.labels = labels_of(rows, list)};
  listing.files = files_of(rows, list, folder);
  return listing;
}

std::vector<std::string> files_in_list(const fs::path& list, const fs::path& folder) {
  return files_of(parse_rows(list), list, folder);
}

}  // namespace octile
