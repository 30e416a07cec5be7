#pragma once

// The commands that finish a job in another toolchain, and the scripts that some of them run.

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "quant/target.h"

namespace octile {

/// A line for a shell, with `purpose` as its comment.
std::string command_line(const std::vector<std::string>& words, std::string_view purpose);

/// A file's name as a positional argument.
std::string unlike_a_flag(const std::string& file);

/// The inputs that have dynamic dimensions, with sizes such as "1x3x224x224" as in a sample. Without a sample: 1 for
/// the first dimension, and an N to fill in for each other.
std::vector<std::pair<std::string, std::string>> dynamic_shapes(const TargetExport& exported, char separator = 'x');

/// One of scripts/, with what it imports from common.py.
struct Script {
  const char* name;
  std::string_view text;
};
extern const Script kAimetScript;
extern const Script kHtpScript;
extern const Script kRknnScript;
extern const Script kRtxScript;

struct ScriptCall {
  std::string model;
  std::vector<std::string> flags;
  std::string result;  ///< The name of what it makes, after `TargetExport::prefix`.
  std::string purpose;
};

/// Writes `script` beside the model, and adds the command that runs it.
void add_script(const Script& script, const ScriptCall& call, const TargetExport& exported, TargetFiles& files);

}  // namespace octile
