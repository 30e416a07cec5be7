#include "cli/goal_flags.h"

#include <sys/wait.h>

#include <cstdio>

#include "analysis/wording.h"
#include "cli/common_flags.h"
#include "core/error.h"
#include "core/text.h"

namespace octile::cli {
namespace {

/// Runs the user's shell command on a model. The score is the last word that it prints.
double run_metric(const std::string& command, const std::filesystem::path& model, BudgetPhase phase) {
  constexpr std::string_view kPlace = "{model}";
  const std::string file = shell_word(std::filesystem::absolute(model).string());
  std::string line = command.find(kPlace) == std::string::npos ? formatted("{} {}", trimmed(command), kPlace) : command;
  for (std::size_t at = line.find(kPlace); at != std::string::npos; at = line.find(kPlace, at + file.size()))
    line.replace(at, kPlace.size(), file);
  line = formatted("export OCTILE_PHASE={}; {}", phase == BudgetPhase::Search ? "search" : "confirm", line);

  FILE* const pipe = ::popen(line.c_str(), "r");  // NOLINT(bugprone-command-processor): it is the user's own command.
  if (!pipe) fail_machine("Cannot start a shell for --metric-cmd. Check the limits on processes and open files.");
  std::string output;
  for (int c = 0; (c = std::fgetc(pipe)) != EOF;) output += static_cast<char>(c);
  if (const int status = ::pclose(pipe); status != 0) {
    fail_input("The metric command '{}' failed with status {}. Try it on the float model.", command,
               WIFEXITED(status) ? WEXITSTATUS(status) : status);
  }
  const std::string_view printed = trimmed(output);
  const std::string_view word = printed.substr(printed.find_last_of(" \t\r\n") + 1);
  const std::optional<double> score = parse_number(word);
  if (!score) fail_input("The metric command '{}' printed '{}' last. Make it end with the score.", command, word);
  return *score;
}

Budget& budget_for(const char* flag, QuantizeOptions& options) {
  if (!options.budget) fail_input("{} needs a budget. Give one with --max-drop.", flag);
  return *options.budget;
}

}  // namespace

FlagGroup goal_flags(QuantizeOptions& options) {
  const auto set_drop = [&options](const std::string& value) {
    options.budget = {.max_drop = parse_number(value).value_or(-1)};
    if (options.budget->max_drop < 0) throw BadValue{"a number that is not negative, such as 0.5"};
  };
  const auto set_metric = [&options](const std::string& value) { budget_for("--metric", options).metric = value; };
  const auto set_command = [&options](const std::string& command) {
    budget_for("--metric-cmd", options).score = std::bind_front(run_metric, command);
  };
  return {"Goals",
          {
              {"--max-drop", "X", "Keep as few layers in float as lose at most X: points of top-1, or see --metric",
               set_drop},
              {"--metric", "NAME",
               "top1, agreement, boxes[:THRESHOLD] (all in points), cosine, or sqnr (X is the least dB)", set_metric},
              {"--metric-cmd", "COMMAND", "A shell command that is given a model and prints its score", set_command},
              {"--tune-for", "DEVICE", "Time INT8 against float on cpu or cuda, and keep what is faster",
               store(options.tune_for)},
          }};
}

}  // namespace octile::cli
