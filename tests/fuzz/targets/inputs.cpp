#include "fuzz/targets/inputs.h"

#include <zip.h>

#include <fstream>

#include "core/error.h"
#include "core/files.h"
#include "core/text.h"
#include "data/numpy.h"

namespace octile::fuzz {
namespace {

constexpr std::string_view kSeparator = "\n@@\n";

}  // namespace

std::vector<std::string_view> parts_of(std::string_view input, std::size_t least) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; (end = input.find(kSeparator)) != std::string_view::npos;) {
    parts.push_back(input.substr(0, end));
    input.remove_prefix(end + kSeparator.size());
  }
  parts.push_back(input);
  if (parts.size() < least) parts.resize(least);
  return parts;
}

std::string from_parts(const std::vector<std::string>& parts) { return joined(parts, kSeparator); }

std::filesystem::path put_file(const std::filesystem::path& path, std::string_view content) {
  std::filesystem::remove(path);  // Some file systems flush a file that is rewritten in place.
  if (!(std::ofstream(path, std::ios::binary) << content << std::flush))
    fail_machine("Cannot write '{}'.", path.string());
  return path;
}

std::string file_content(const std::filesystem::path& path) { return std::string(map_file(path, "file").text()); }

std::filesystem::path put_archive(const std::filesystem::path& path, std::span<const std::string_view> entries) {
  std::filesystem::remove(path);
  zip_t* zip = zip_open(path.c_str(), ZIP_CREATE, nullptr);
  for (std::string_view entry : entries) {
    const bool compressed = entry.starts_with('+');
    const std::size_t end = entry.find('\n');
    if (end == std::string_view::npos) continue;
    const std::string name(entry.substr(0, end).substr(compressed ? 1 : 0));
    entry.remove_prefix(end + 1);
    zip_source_t* source = zip_source_buffer(zip, entry.data(), entry.size(), 0);
    if (const zip_int64_t index = zip_file_add(zip, name.c_str(), source, 0); index >= 0) {
      zip_set_file_compression(zip, index, compressed ? ZIP_CM_DEFLATE : ZIP_CM_STORE, 0);
      zip_file_set_dostime(zip, index, 0, 0x21, 0);  // The same bytes at any time.
    } else {
      zip_source_free(source);
    }
  }
  if (zip_close(zip) != 0) zip_discard(zip);
  return path;
}

std::string npy_bytes(const Tensor& tensor) {
  return npy_header(tensor.type(), tensor.shape()).append(static_cast<const char*>(tensor.data()), tensor.byte_size());
}

void read_with_any(std::initializer_list<std::function<void()>> readers) {
  std::vector<std::string> refusals;
  for (const std::function<void()>& reader : readers) {
    try {
      reader();
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::BadInput) throw;
      refusals.emplace_back(error.what());
    }
  }
  if (refusals.size() == readers.size()) fail_input("{}", joined(refusals, "\n"));
}

}  // namespace octile::fuzz
