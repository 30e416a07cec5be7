#pragma once

// Finds the files that hold one sample each.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "data/labels.h"

namespace octile {

enum class FileKind : std::uint8_t { Other, Image, Npz, Npy, Raw, OtherImage };

/// By the extension, in any case.
FileKind kind_of(std::string_view file);

struct Listing {
  std::vector<std::string> files;  ///< Not empty.
  Labels labels;                   ///< None, or one for each file.
  std::int64_t class_folders = 0;  ///< As in Dataset.
};

/// The visible files in `folder` and below it, in the order of their names, with numbers going by value.
std::vector<std::string> files_under(const std::filesystem::path& folder);

/// The kind of those among a folder's `files` that are its samples; Other if there are none.
FileKind kind_of_samples(const std::vector<std::string>& files);

/// The samples in a folder: its images, or else its .npz, .npy or .bin files. Sub-folders are classes.
Listing list_folder(const std::filesystem::path& folder);

/// The samples in a `file label` list. Names resolve in `folder` if it is given, else beside the list or in the
/// folder of the same stem.
Listing read_list(const std::filesystem::path& list, const std::filesystem::path& folder = {});
/// Only its files.
std::vector<std::string> files_in_list(const std::filesystem::path& list, const std::filesystem::path& folder = {});

}  // namespace octile
