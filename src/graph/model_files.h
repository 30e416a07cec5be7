#pragma once

#include <filesystem>
#include <vector>

namespace octile {

/// `model` and the files of external data that it names, without reading it as a model. It may list a few more.
std::vector<std::filesystem::path> model_files(const std::filesystem::path& model);

}  // namespace octile
