#include "data/idx.h"

#include <zlib.h>

#include <memory>
#include <string>

#include "core/error.h"
#include "core/tensors.h"
#include "data/size_limits.h"

namespace octile {
namespace {

constexpr std::string_view kGzipMagic = "\x1f\x8b";

/// The element type that an IDX file's first four bytes declare; Unknown for any other file.
DataType declared_type(std::string_view start) {
  if (start.size() < 4 || start[0] != 0 || start[1] != 0 || start[3] < 1 || start[3] > 5) return DataType::Unknown;
  switch (start[2]) {
    case 0x08: return DataType::UInt8;
    case 0x09: return DataType::Int8;
    case 0x0b: return DataType::Int16;
    case 0x0c: return DataType::Int32;
    case 0x0d: return DataType::Float32;
    case 0x0e: return DataType::Float64;
    default: return DataType::Unknown;
  }
}

/// The first `size` bytes of what a gzip file holds.
Bytes gunzipped(const std::filesystem::path& path, const std::string& name, std::int64_t size) {
  const std::shared_ptr<gzFile_s> file(gzopen(path.c_str(), "rbe"), gzclose);
  return spooled(name, size, [file, name](std::span<std::byte> into) -> std::int64_t {
    const int count = gzread(file.get(), into.data(), static_cast<unsigned>(into.size()));
    if (count < 0) fail_input("Cannot read {}: its compressed data is damaged. Copy it again.", name);
    return count;
  });
}

}  // namespace

bool looks_like_idx(std::string_view start) {
  return start.starts_with(kGzipMagic) || declared_type(start) != DataType::Unknown;
}

Array open_idx(const std::filesystem::path& path) {
  const Bytes file = open_bytes(path);
  const bool compressed = read_text(file, 0, 2) == kGzipMagic;
  // A gzip file does not say how long its content is, so only the header can tell.
  const Bytes content = compressed ? gunzipped(path, file.name, kMaxDecompressedBytes) : file;
  const std::string start = read_text(content, 0, 4);
  const DataType type = declared_type(start);
  if (type == DataType::Unknown) {
    fail_input("Cannot read {}: it holds no IDX array. If it is an archive of samples, unpack it.", file.name);
  }
  const std::int64_t rank = start[3];
  const Array sizes = checked({content, 4, DataType::UInt32, {rank}, true});
  Array array{content, 4 + 4 * rank, type, to_integers(read_whole(sizes)), true};
  if (!compressed) return checked(array);

  auto size = static_cast<double>(element_size(type));
  for (const std::int64_t dimension : array.shape) size *= static_cast<double>(dimension);
  if (size > kMaxDecompressedBytes) {
    fail_input("Cannot read {}: it would decompress to more than the limit of {} GiB. Unpack it with gunzip.",
               file.name, kMaxDecompressedBytes >> 30);
  }
  array.bytes = gunzipped(path, file.name, array.offset + static_cast<std::int64_t>(size));
  return checked(array);
}

std::optional<std::filesystem::path> idx_labels_beside(const std::filesystem::path& images) {
  std::string name = images.filename().string();
  const std::size_t word = name.rfind("images");
  const std::size_t rank = name.find("idx3", word);
  if (rank == std::string::npos) return std::nullopt;
  name.replace(rank, 4, "idx1").replace(word, 6, "labels");
  const std::filesystem::path labels = images.parent_path() / name;
  std::error_code ignored;
  return std::filesystem::exists(labels, ignored) ? std::optional(labels) : std::nullopt;
}

}  // namespace octile
