#include <filesystem>

#include "cli/commands.h"
#include "cli/common_flags.h"
#include "cli/results.h"
#include "core/error.h"
#include "core/log.h"
#include "pipeline/commands/lint.h"

namespace octile::cli {

ExitStatus lint_command(const Invocation& invocation) {
  std::filesystem::path model;
  LintOptions options;
  DataChoice data;
  bool fix = false;
  bool json = false;
  const FlagGroup own{
      "Options",
      {
          required({"MODEL", "FILE", "A quantized ONNX model, from any tool", store(model)}),
          {"--target", "NAME", "Where it will run: octile (default), tensorrt[:VERSION], ort or openvino",
           store(options.target)},
          {"--fix", "", "Move, add and remove Q/DQ pairs to suit the target", assign(fix, true)},
          {"-o,--output", "FILE", "The model that --fix writes", store(options.output)},
      }};
  std::string needs_fix;
  if (!parse_flags(invocation, {own, watched(data_flags(data, DataUse::Optional), needs_fix),
                                watched(preprocessing_flags(data.options), needs_fix), engine_flags(options.engine),
                                message_flags(json)})) {
    return ExitStatus::Done;
  }
  if (fix == options.output.empty()) fail_input("--fix and -o go together. See 'octile lint --help'.");
  if (!fix && !needs_fix.empty()) warn("{} does nothing without --fix: the check reads only the model.", needs_fix);
  options.data = data.options;
  const LintResult result = lint(model, options);
  print_report(result, json);
  return result.accepted() ? ExitStatus::Done : ExitStatus::Missed;
}

}  // namespace octile::cli
