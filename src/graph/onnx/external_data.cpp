#include "graph/onnx/external_data.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

bool lies_inside(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

/// Follows links. Download caches link both the model and its data into one store, so the folder in which the model
/// really lies counts as well.
bool is_beside(const fs::path& file, const fs::path& model) {
  std::error_code failure;
  const fs::path real = fs::canonical(file, failure);
  return !failure &&
         (lies_inside(real, fs::canonical(fs::absolute(model).parent_path(), failure)) ||
          lies_inside(real, fs::canonical(model, failure).parent_path())) &&
         !failure;
}

/// Text that is not a count gives one that no file can satisfy.
std::size_t count_field(const std::map<std::string, std::string>& fields, const std::string& key,
                        std::size_t otherwise) {
  const auto found = fields.find(key);
  if (found == fields.end()) return otherwise;
  const char* end = found->second.data() + found->second.size();
  std::size_t count = 0;
  const std::from_chars_result result = std::from_chars(found->second.data(), end, count);
  return result.ec == std::errc{} && result.ptr == end ? count : std::numeric_limits<std::size_t>::max();
}

}  // namespace

ExternalData::ExternalData(fs::path model, std::string source) : model_(std::move(model)), source_(std::move(source)) {}

Tensor ExternalData::read(const std::string& name, DataType type, const Shape& shape,
                          const std::map<std::string, std::string>& fields) {
  const std::string location = fields.contains("location") ? fields.at("location") : "";
  const MappedFile& file = open(location);
  const std::size_t needed = Tensor(type, shape, nullptr).byte_size();
  const std::size_t offset = count_field(fields, "offset", 0);
  const std::size_t length = count_field(fields, "length", needed);
  if ((length != needed && length != 0) || offset > file.bytes.size() || needed > file.bytes.size() - offset) {
    fail_input(
        "Cannot read the model '{}': its data file '{}' ({} bytes) does not hold the {} bytes of '{}' where the model "
        "says. The file is truncated or belongs to another model; copy or export both again.",
        source_, location, file.bytes.size(), needed, name);
  }
  const bool aligned = offset % std::max<std::size_t>(element_size(type), 1) == 0;
  if (!aligned || needed == 0) return Tensor::copy_of(type, shape, file.bytes.subspan(offset, needed));
  return {type, shape, std::shared_ptr<void>(file.owner, static_cast<std::byte*>(file.owner.get()) + offset)};
}

const MappedFile& ExternalData::open(const std::string& location) {
  if (const auto found = files_.find(location); found != files_.end()) return found->second;
  if (model_.empty()) {
    fail_input("Cannot read the model '{}' from memory: its weights are in '{}'. Open it by its path.", source_,
               location);
  }
  const fs::path relative = fs::path(location).lexically_normal();
  const fs::path path = model_.parent_path() / relative;
  const bool plain = !relative.empty() && relative.is_relative() && *relative.begin() != ".." &&
                     location.find('\0') == std::string::npos;
  std::error_code ignored;
  if (plain && !fs::exists(path, ignored)) {
    fail_input("Cannot read the model '{}': its weights are in '{}', which is missing. Copy that file beside it.",
               source_, path.string());
  }
  if (!plain || !is_beside(path, model_)) {
    fail_input(
        "Cannot read the model '{}': its data file '{}' lies outside the model's folder. Save the model with its data "
        "beside it.",
        source_, location);
  }
  return files_[location] = map_file(path, "model's data file");
}

}  // namespace octile
