#include "targets/next_steps.h"

#include <algorithm>
#include <cctype>

#include "core/error.h"
#include "core/files.h"

namespace octile {
namespace {

std::string shell_word(const std::string& word) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           std::string_view("_-+=.,:/").find(c) != std::string::npos;
  };
  if (std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

}  // namespace

std::string unlike_a_flag(const std::string& file) { return file.starts_with('-') ? "./" + file : file; }

std::string command_line(const std::vector<std::string>& words, std::string_view purpose) {
  std::string line;
  for (const std::string& word : words) line += shell_word(word) + ' ';
  return formatted("{}{}# {}", line, line.empty() ? "" : " ", purpose);
}

std::vector<std::pair<std::string, std::string>> dynamic_shapes(const TargetExport& exported, char separator) {
  std::vector<std::pair<std::string, std::string>> shapes;
  for (const TensorSpec& input : exported.quantized_model.graph.inputs) {
    if (std::ranges::find(input.shape, -1) == input.shape.end()) continue;
    const auto sample = exported.sample_shapes.find(input.name);
    std::string text;
    for (const std::int64_t size : sample == exported.sample_shapes.end() ? input.shape : sample->second) {
      text += text.empty() ? std::to_string(std::abs(size)) : separator + (size < 0 ? "N" : std::to_string(size));
    }
    shapes.emplace_back(input.name, text);
  }
  return shapes;
}

void add_script(const Script& script, const ScriptCall& call, const TargetExport& exported, TargetFiles& files) {
  const std::string file = exported.prefix + script.name;
  write_file(files.files.emplace_back(file), script.text);
  std::vector<std::string> words{"python", unlike_a_flag(file), unlike_a_flag(call.model)};
  words.insert(words.end(), call.flags.begin(), call.flags.end());
  for (const auto& [input, sizes] : dynamic_shapes(exported)) words.push_back(formatted("--shape={}:{}", input, sizes));
  words.push_back("--output=" + exported.prefix + call.result);
  files.next_steps.push_back(command_line(words, call.purpose));
}

}  // namespace octile
