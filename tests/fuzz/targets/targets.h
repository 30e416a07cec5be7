#pragma once

// What the fuzzer feeds: each reader of files, with as much of the code behind it as trusts what was read.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace octile::fuzz {

using Folder = std::filesystem::path;
using Seeds = std::vector<std::string>;

/// `folder` is for the target's own files.
struct FuzzTarget {
  std::string_view name;
  /// Returns if the input is good. Anything but that, or an Error of the kind BadInput, is a finding.
  void (*read)(std::string_view input, const Folder& folder);
  /// Inputs that `read` takes.
  Seeds (*seeds)(const Folder& folder);
  /// A change that keeps the input's structure; nothing to have its bytes changed instead. May be null.
  std::optional<std::string> (*mutate)(std::string_view input, std::uint32_t seed) = nullptr;
};

std::span<const FuzzTarget> fuzz_targets();
const FuzzTarget& fuzz_target(std::string_view name);

/// The message with which the target refuses `input`, or nothing if it takes it. Other exceptions pass.
std::optional<std::string> refusal(const FuzzTarget& target, std::string_view input, const Folder& folder);

void read_numpy(std::string_view input, const Folder& folder);
void read_labels(std::string_view input, const Folder& folder);
void read_records(std::string_view input, const Folder& folder);
void read_image(std::string_view input, const Folder& folder);
void read_plan(std::string_view input, const Folder& folder);
void read_statistics(std::string_view input, const Folder& folder);
void read_tensorrt(std::string_view input, const Folder& folder);
void read_engine(std::string_view input, const Folder& folder);
void read_model(std::string_view input, const Folder& folder);

Seeds numpy_seeds(const Folder& folder);
Seeds label_seeds(const Folder& folder);
Seeds record_seeds(const Folder& folder);
Seeds image_seeds(const Folder& folder);
Seeds plan_seeds(const Folder& folder);
Seeds statistics_seeds(const Folder& folder);
Seeds tensorrt_seeds(const Folder& folder);
Seeds engine_seeds(const Folder& folder);
Seeds model_seeds(const Folder& folder);

std::optional<std::string> mutate_model(std::string_view input, std::uint32_t seed);
std::optional<std::string> mutate_engine(std::string_view input, std::uint32_t seed);

}  // namespace octile::fuzz
