#include "cli/flags.h"

#include <CLI/CLI.hpp>
#include <iostream>
#include <utility>

#include "core/error.h"

namespace octile::cli {
namespace {

CLI::Option* declare(CLI::App& app, const Flag& flag) {
  if (flag.value.empty()) return app.add_flag(flag.names)->description(flag.help)->disable_flag_override();
  CLI::Option* option =
      app.add_option(flag.names)->description(flag.help)->required(flag.required)->type_name(flag.value);
  option->option_text(flag.names.starts_with('-') ? flag.value + (flag.required ? " (required)" : "") : " ");
  if (flag.repeats) option->take_all();
  return option;
}

}  // namespace

bool parse_flags(const Invocation& invocation, const std::vector<FlagGroup>& groups) {
  CLI::App app(invocation.summary);
  std::string usage = "Usage: octile " + invocation.command;
  for (const Flag& flag : groups.front().flags) usage += flag.names.starts_with('-') ? "" : " " + flag.names;
  app.usage(usage + " [OPTIONS]");
  app.get_formatter()->column_width(32);
  app.get_formatter()->right_column_width(80);
  app.get_formatter()->long_option_alignment_ratio(0.2F);
  app.set_help_flag();  // Added again below, so that its group comes last.
  std::vector<std::pair<const Flag*, const CLI::Option*>> declared;
  for (const FlagGroup& group : groups) {
    for (const Flag& flag : group.flags) declared.emplace_back(&flag, declare(app, flag)->group(group.title));
  }
  app.set_help_flag("-h,--help", "Show this help")->group(groups.back().title);
  try {
    app.parse(std::vector<std::string>(invocation.arguments.rbegin(), invocation.arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return false;
  } catch (const CLI::ParseError& error) {
    std::string cause = error.what();
    if (const std::size_t at = cause.find(": 1 required"); at != std::string::npos) cause.erase(at) += " needs a value";
    fail_input("{}. See 'octile {} --help'.", cause, invocation.command);
  }
  for (const auto& [flag, option] : declared) {
    if (option->count() > 1 && !flag->repeats && !flag->value.empty()) {
      fail_input("{} is given more than once. Give it one value.", option->get_name());
    }
    for (const std::string& value : option->results()) {
      try {
        flag->set(value);
      } catch (const BadValue& bad) {
        fail_input("Cannot use '{}' for {}: give {}.", value, option->get_name(), bad.expected);
      }
    }
  }
  return true;
}

}  // namespace octile::cli
