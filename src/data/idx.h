#pragma once

// IDX, the format of MNIST, plain or compressed with gzip.

#include <filesystem>
#include <optional>
#include <string_view>

#include "data/array.h"

namespace octile {

/// Whether a file that begins with these bytes is IDX or gzip.
bool looks_like_idx(std::string_view start);

Array open_idx(const std::filesystem::path& path);

/// The labels that MNIST's naming pairs with these images, if that file exists.
std::optional<std::filesystem::path> idx_labels_beside(const std::filesystem::path& images);

}  // namespace octile
