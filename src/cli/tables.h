#pragma once

// The pieces of which results are laid out for people.

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "octile/tensor.h"

namespace octile::cli {

using Row = std::vector<std::string>;

/// `alignment` has '<' or '>' for each column. Control characters, which a name from a model may hold, become '?'.
std::string table(const std::vector<Row>& rows, std::string_view alignment = "<<");

/// Adds lines under one title, up to `most` of them.
void add_list(std::vector<Row>& rows, const std::string& title, const std::vector<std::string>& lines,
              std::size_t most = 8);

std::string percent(double fraction);

/// "x:1x3x224x224" for each.
std::vector<std::string> shape_lines(const std::map<std::string, Shape>& shapes);

}  // namespace octile::cli
