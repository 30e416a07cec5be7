#pragma once

// The flags that several commands share, and setters for writing flags.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "cli/flags.h"
#include "octile/data.h"
#include "octile/engine.h"

namespace octile::cli {

using Setter = std::function<void(const std::string&)>;

Setter store(std::string& target);
Setter store(std::filesystem::path& target);
Setter append(std::vector<std::string>& target);
/// A whole number above 0.
Setter store_count(std::int64_t& target);
/// For a switch.
Setter assign(bool& target, bool value);
/// The position of `value` among `choices`.
int choice_of(const std::string& value, const std::vector<std::string>& choices);

Flag required(Flag flag);
Flag repeated(Flag flag);

Flag model_flag(std::filesystem::path& model);
/// Warns of a name whose extension is not `extension`, but that of another format.
Flag output_flag(std::filesystem::path& output, const std::string& extension, std::string help);
Flag batch_flag(std::int64_t& batch);
Flag pad_mask_flag(std::string& input);

/// Data options whose sizes may be ranges, such as 1..32. In `options` those dimensions are left free.
struct DataChoice {
  DataOptions options;
  DataOptions lowest;  ///< Only their shapes and dims are set: to the two ends of the ranges.
  DataOptions highest;

  /// `options` with each range at its low end doubled `doublings` times, but no higher than its high end.
  [[nodiscard]] DataOptions at_step(int doublings) const;
  [[nodiscard]] DataOptions at_highest() const;
};

enum class DataUse : std::uint8_t { Required, Optional, RandomByDefault };

FlagGroup data_flags(DataChoice& data, DataUse use);
FlagGroup preprocessing_flags(DataOptions& data);
FlagGroup engine_flags(EngineOptions& engine);
FlagGroup message_flags(bool& json);

/// `group` less the flags of these names.
FlagGroup without(FlagGroup group, const std::vector<std::string>& names);
/// Makes each flag of `group` set `given` to its name too.
FlagGroup watched(FlagGroup group, std::string& given);

}  // namespace octile::cli
