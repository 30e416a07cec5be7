#include <filesystem>

#include "cli/commands.h"
#include "cli/common_flags.h"
#include "cli/goal_flags.h"
#include "cli/results.h"
#include "cli/training_flags.h"
#include "cluster/launch.h"
#include "core/collective.h"
#include "core/log.h"
#include "core/text.h"

namespace octile::cli {
namespace {

FlagGroup method_flags(QuantizeOptions& options) {
  const auto set_effort = [&options](const std::string& value) {
    options.effort = static_cast<Effort>(choice_of(value, {"fast", "default", "max"}));
  };
  const auto add_outputs = [&options](const std::string& list) {
    for (const std::string& name : split(list, ',')) options.outputs.push_back(name);
  };
  return {"Method",
          {
              {"--target", "NAME",
               "Where the model will run: octile (default), tensorrt[:8.6|10|11|rtx], ort[:vnni,qlinear], "
               "openvino[:vnni], qnn, rknn; or, "
               "with a float model and ranges, trt[:RELEASE,ALGORITHM], snpe, rv, atlas, ti, stpu[:winograd], "
               "magicmind or imx",
               store(options.target)},
              {"--calibrator", "NAME", "auto (default), minmax, percentile[:P], entropy, mse or octav",
               store(options.calibrator)},
              {"--effort", "LEVEL", "fast, default or max", set_effort},
              repeated({"--keep-float", "RULE", "Leave nodes in float: a name, a pattern, op:TYPE or FIRST..LAST",
                        append(options.keep_float)}),
              repeated({"--override", "RULE=SETTING",
                        "Set nodes to float, int8, int16, per-token, per-tensor, range:LOW:HIGH or a calibrator",
                        append(options.overrides)}),
              {"--config", "FILE", "A file with one override on each line", store(options.config)},
              {"--plan", "FILE", "Apply this Plan instead of calibrating", store(options.plan)},
              {"--from-cache", "FILE", "Take the scales from a TensorRT calibration cache", store(options.from_cache)},
              {"--statistics", "FILE", "Where statistics are saved and reused (default: beside the output)",
               store(options.statistics)},
              repeated({"--outputs", "TENSOR,...", "Cut the graph at these tensors", add_outputs}),
              pad_mask_flag(options.pad_mask),
              {"--no-fold-batch-norm", "", "Keep BatchNormalization nodes", assign(options.fold_batch_norm, false)},
          }};
}

/// The evaluation data is prepared like the calibration data, but is used whole and owns the labels.
void set_data(QuantizeOptions& options, const DataOptions& data, const std::filesystem::path& eval_path) {
  options.data = data;
  if (eval_path.empty()) return;
  options.eval_data = data;
  options.eval_data.path = eval_path;
  options.eval_data.max_samples = 0;
  options.data.labels.clear();
}

}  // namespace

ExitStatus quantize_command(const Invocation& invocation) {
  std::filesystem::path model;
  std::filesystem::path output;
  std::filesystem::path eval_path;
  QuantizeOptions options;
  DataChoice data;
  bool json = false;
  const FlagGroup own{
      "Options",
      {
          required({"MODEL", "FILE", "A float ONNX model, or the folder of a decoder's export", store(model)}),
          output_flag(output, ".onnx", "The INT8 model; its other files go beside it"),
          {"--eval-data", "PATH", "Other samples, on which to measure the result", store(eval_path)},
          batch_flag(options.batch),
          {"--no-report", "", "Do not write the HTML report", assign(options.report, false)},
      }};
  if (!parse_flags(invocation, {own, method_flags(options), refinement_flags(options.refinement), goal_flags(options),
                                data_flags(data, DataUse::Optional), preprocessing_flags(data.options),
                                engine_flags(options.engine), message_flags(json)})) {
    return ExitStatus::Done;
  }
  set_data(options, data.options, eval_path);

  join_launched_processes();
  const QuantizeResult result = quantize(model, output, options);
  if (!is_first_rank()) return ExitStatus::Done;
  print_report(result, json);
  for (const std::string& sentence : result.warnings) warn("{}", sentence);
  return result.passed ? ExitStatus::Done : ExitStatus::Missed;
}

}  // namespace octile::cli
