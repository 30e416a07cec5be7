#pragma once

#include <filesystem>

#include "octile/tensor.h"

namespace octile {

/// Writes an .npz file atomically.
void save_npz(const TensorMap& arrays, const std::filesystem::path& path);

}  // namespace octile
