#include "engine/engine_file.h"

#include <bit>
#include <cstring>
#include <string_view>

#include "core/error.h"
#include "core/files.h"
#include "core/hash.h"
#include "graph/onnx_io.h"

namespace octile {
namespace {

static_assert(std::endian::native == std::endian::little, "Engine files are little-endian.");

constexpr std::string_view kMagic = "\x89OCTILE\n";
constexpr std::uint64_t kVersion = 1;

constexpr std::string_view kModelKey = "model";
constexpr std::string_view kFloatKey = "float";
constexpr std::string_view kChoicePrefix = "kernel:";

void append_number(std::string& bytes, std::uint64_t number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void append_record(std::string& bytes, std::string_view key, std::string_view value) {
  for (const std::string_view text : {key, value}) {
    append_number(bytes, text.size());
    bytes += text;
  }
}

/// Takes numbers and strings off the front of a file.
class Reader {
 public:
  Reader(std::string_view bytes, std::string file) : rest_(bytes), file_(std::move(file)) {}

  [[nodiscard]] std::string_view rest() const { return rest_; }

  std::uint64_t number() {
    std::uint64_t number = 0;
    std::memcpy(&number, take(sizeof number).data(), sizeof number);
    return number;
  }
  std::string_view text() { return take(number()); }

  [[noreturn]] void fail_damaged() const {
    fail_input("Cannot read the engine file '{}': it is truncated or damaged. Build it again from the model.", file_);
  }

 private:
  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) fail_damaged();
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
  std::string file_;
};

Session open_engine_file(std::string_view bytes, const std::string& file, EngineOptions options) {
  Reader reader(bytes.substr(kMagic.size()), file);
  if (const std::uint64_t version = reader.number(); version != kVersion) {
    fail_input(
        "Cannot read the engine file '{}': it has format version {}, and this release reads version {}. Upgrade "
        "Octile, or build it again from the model.",
        file, version, kVersion);
  }
  if (const std::uint64_t checksum = reader.number(); checksum != hash_text(reader.rest())) reader.fail_damaged();

  std::string_view model;
  KernelChoices choices;
  while (!reader.rest().empty()) {
    const std::string_view key = reader.text();
    const std::string_view value = reader.text();
    if (key == kModelKey) model = value;
    if (key == kFloatKey && options.float_precision == FloatPrecision::Auto) {
      options.float_precision = value == "fp16" ? FloatPrecision::Fp16 : FloatPrecision::Fp32;
    }
    if (key.starts_with(kChoicePrefix)) choices.emplace(key.substr(kChoicePrefix.size()), value);
  }
  if (model.empty()) reader.fail_damaged();
  return {parse_model(std::as_bytes(std::span(model)), file), options, std::move(choices)};
}

}  // namespace

Session open_session(const std::filesystem::path& path, const EngineOptions& options) {
  const MappedFile file = map_file(path, "model");
  if (file.text().starts_with(kMagic)) return open_engine_file(file.text(), path.string(), options);
  return {load_model(path), options};
}

void save_engine(const Session& session, const std::filesystem::path& path) {
  std::string records;
  append_record(records, kModelKey, serialize_model(session.model()));
  if (const FloatPrecision precision = session.options().float_precision; precision != FloatPrecision::Auto) {
    append_record(records, kFloatKey, precision == FloatPrecision::Fp16 ? "fp16" : "fp32");
  }
  for (const auto& [key, value] : session.kernel_choices()) {
    append_record(records, std::string(kChoicePrefix) + key, value);
  }

  std::string header(kMagic);
  append_number(header, kVersion);
  append_number(header, hash_text(records));
  AtomicFile file(path);
  file.write(header);
  file.write(records);
  file.commit();
}

}  // namespace octile
