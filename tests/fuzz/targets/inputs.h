#pragma once

// One input of the fuzzer can stand for several files, or for an archive whose checksums are always right.

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "octile/tensor.h"

namespace octile::fuzz {

/// The pieces between the lines "@@"; at least `least`, of which those that the input lacks are empty.
std::vector<std::string_view> parts_of(std::string_view input, std::size_t least = 1);
std::string from_parts(const std::vector<std::string>& parts);

/// Writes a file without waiting for the disk, and returns its path.
std::filesystem::path put_file(const std::filesystem::path& path, std::string_view content);
std::string file_content(const std::filesystem::path& path);

/// Writes a ZIP file. Each entry is a line with its name, which starts with + to have it compressed, then its content.
std::filesystem::path put_archive(const std::filesystem::path& path, std::span<const std::string_view> entries);
std::string npy_bytes(const Tensor& tensor);
/// The entry for an array of an .npz file.
inline std::string npz_entry(const std::string& name, const Tensor& tensor) {
  return name + ".npy\n" + npy_bytes(tensor);
}

/// Tries every reader, and passes their refusal on only if none takes the input.
void read_with_any(std::initializer_list<std::function<void()>> readers);

}  // namespace octile::fuzz
