#include "cli/tables.h"

#include <algorithm>

#include "core/error.h"
#include "core/tensors.h"

namespace octile::cli {

std::string table(const std::vector<Row>& rows, std::string_view alignment) {
  std::vector<std::size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      std::string cell = row[i];
      std::ranges::replace_if(cell, [](unsigned char c) { return c < ' ' || c == '\x7f'; }, '?');
      text += (alignment[i] == '<' ? cell + padding : padding + cell) + "  ";
    }
    text.erase(text.find_last_not_of(' ') + 1) += '\n';
  }
  return text;
}

void add_list(std::vector<Row>& rows, const std::string& title, const std::vector<std::string>& lines,
              std::size_t most) {
  const std::size_t shown = lines.size() > most + 1 ? most : lines.size();
  for (std::size_t i = 0; i < shown; ++i) rows.push_back({i == 0 ? title : "", lines[i]});
  if (shown < lines.size()) rows.push_back({"", formatted("and {} more (see --json)", lines.size() - shown)});
}

std::string percent(double fraction) { return formatted("{:.2f}%", 100 * fraction); }

std::vector<std::string> shape_lines(const std::map<std::string, Shape>& shapes) {
  std::vector<std::string> lines;
  lines.reserve(shapes.size());
  for (const auto& [name, shape] : shapes) lines.push_back(formatted("{}:{}", name, shape_text(shape)));
  return lines;
}

}  // namespace octile::cli
