// The commands that run a model over samples.

#include <filesystem>
#include <utility>
#include <vector>

#include "cli/commands.h"
#include "cli/common_flags.h"
#include "cli/results.h"

namespace octile::cli {
namespace {

/// What `run` and `eval` have in common.
struct DataRequest {
  std::filesystem::path model;
  bool json = false;

  [[nodiscard]] bool parse(const Invocation& invocation, std::vector<Flag> own, RunOptions& options) {
    own.insert(own.begin(), model_flag(model));
    own.push_back(batch_flag(options.batch));
    DataChoice data;
    const bool proceed = parse_flags(invocation, {{"Options", std::move(own)},
                                                  data_flags(data, DataUse::Required),
                                                  preprocessing_flags(data.options),
                                                  engine_flags(options.engine),
                                                  message_flags(json)});
    options.data = data.options;
    return proceed;
  }
};

}  // namespace

ExitStatus run_command(const Invocation& invocation) {
  DataRequest request;
  RunOptions options;
  std::filesystem::path output;
  if (request.parse(invocation, {output_flag(output, ".npz", "The .npz file for the outputs")}, options)) {
    print_report(RunReport{output, run_model(request.model, output, options)}, request.json);
  }
  return ExitStatus::Done;
}

ExitStatus eval_command(const Invocation& invocation) {
  DataRequest request;
  EvaluateOptions options;
  const Flag reference{"--reference", "FILE", "A model to compare with, usually the float one",
                       store(options.reference)};
  if (request.parse(invocation, {reference, pad_mask_flag(options.pad_mask)}, options))
    print_report(evaluate(request.model, options), request.json);
  return ExitStatus::Done;
}

}  // namespace octile::cli
