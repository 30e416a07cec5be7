#include <filesystem>

#include "cli/commands.h"
#include "cli/common_flags.h"
#include "cli/results.h"
#include "core/log.h"

namespace octile::cli {

ExitStatus analyze_command(const Invocation& invocation) {
  std::filesystem::path float_model;
  std::filesystem::path quantized;
  AnalyzeOptions options;
  DataChoice data;
  bool json = false;
  const FlagGroup own{
      "Options",
      {
          required({"FLOAT", "FILE", "The float ONNX model", store(float_model)}),
          required({"QUANTIZED", "FILE", "Its Q/DQ form, from any tool", store(quantized)}),
          {"--plan", "FILE", "The Plan of the quantized model (default: the one beside it)", store(options.plan)},
          pad_mask_flag(options.pad_mask),
      }};
  if (parse_flags(invocation,
                  {own, data_flags(data, DataUse::Required), preprocessing_flags(data.options),
                   without(engine_flags(options.engine), {"--kernels", "--float", "--strict"}), message_flags(json)})) {
    if (options.engine.device.starts_with("cuda")) warn("The analysis runs on the CPU, whatever --device says.");
    options.data = data.options;
    print_report(analyze(float_model, quantized, options), json);
  }
  return ExitStatus::Done;
}

}  // namespace octile::cli
