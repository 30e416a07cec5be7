// Dipoorlet's flags, mapped onto the quantize job.

#include <algorithm>

#include "cli/commands.h"
#include "cli/common_flags.h"
#include "cli/results.h"
#include "cluster/launch.h"
#include "core/collective.h"
#include "core/log.h"
#include "core/tensors.h"
#include "core/text.h"
#include "pipeline/dipoorlet/dipoorlet.h"

namespace octile::cli {
namespace {

/// The flags that only together give an option, with Dipoorlet's defaults.
struct Settings {
  std::string method = "mse";
  double threshold = 0.99999;
  bool adaround = false;
  bool brecq = false;
  bool drop = false;
  std::int64_t ada_batch = 64;
  std::int64_t ada_epochs = 0;
  bool sparse = false;
  double sparse_rate = 0.5;
  std::string pattern = "unstruction";
  std::string format = "qdq";
  std::string model_type;
  bool winograd = false;
  bool lists_layers = true;
  bool shares_job = false;
  std::int64_t bins = 0;
};

Setter store_choice(std::string& target, const std::vector<std::string>& choices) {
  return [&target, choices](const std::string& value) { target = choices[choice_of(value, choices)]; };
}

Setter store_fraction(double& target) {
  return [&target](const std::string& value) {
    target = parse_number(value).value_or(0);
    if (target <= 0 || target > 1) throw BadValue{"a fraction above 0 and up to 1"};
  };
}

void ignore(const std::string& /*value*/) {}

std::vector<FlagGroup> flags_for(DipoorletOptions& options, Settings& settings) {
  QuantizeOptions& job = options.quantize;
  const std::vector<std::string> targets{"trt", "snpe", "rv", "atlas", "ti", "stpu", "magicmind", "imx"};
  return {
      {"Options",
       {
           required({"-M,--model", "FILE", "A float ONNX model", store(options.model)}),
           required({"-I,--input_dir", "FOLDER", "Samples, as INPUT/0.bin and so on", store(job.data.path)}),
           required({"-N,--data_num", "N", "How many of them to use", store_count(job.data.max_samples)}),
           required({"-D,--deploy", "TARGET", joined(targets), store_choice(job.target, targets)}),
           {"-O,--output_dir", "FOLDER", "Default: 'results' beside the model", store(options.folder)},
           {"-A,--act_quant", "NAME", "mse (default), minmax or hist",
            store_choice(settings.method, {"minmax", "hist", "mse"})},
           {"--threshold", "FRACTION", "Of the values that hist keeps (default: 0.99999)",
            store_fraction(settings.threshold)},
           repeated({"--skip_layers", "NAME...", "Leave these nodes in float", append(job.keep_float)}),
           {"--stpu_wg", "", "Give stpu the ranges of Winograd weights", assign(settings.winograd, true)},
           {"--quant_format", "FORM", "QOP also writes a model of QLinear operators",
            store_choice(settings.format, {"qdq", "qop"})},
           {"--savefp", "", "Save the float model's outputs", assign(options.saves_float_outputs, true)},
           {"--skip_prof_layer", "", "Do not print each layer's cosine", assign(settings.lists_layers, false)},
           {"--slurm", "", "Let the launcher's processes share the job", assign(settings.shares_job, true)},
           {"--mpirun", "", "The same", assign(settings.shares_job, true)},
       }},
      {"Refinement",
       {
           {"--bc", "", "Correct biases", assign(options.corrects_biases, true)},
           {"--we", "", "Equalize weights", assign(options.equalizes, true)},
           {"--update_bn", "", "Re-estimate BatchNormalization", assign(job.refinement.reestimate_batch_norm, true)},
           {"--adaround", "", "Learn the rounding of each layer", assign(settings.adaround, true)},
           {"--brecq", "", "Learn it for each block", assign(settings.brecq, true)},
           {"--drop", "", "With --brecq: QDrop", assign(settings.drop, true)},
           {"--ada_epoch", "N", "Passes over the samples (default: by the device)", store_count(settings.ada_epochs)},
           {"--ada_bs", "N", "Samples for which a pass takes one step (default: 64)", store_count(settings.ada_batch)},
           {"--sparse", "", "Prune, in place of learned rounding", assign(settings.sparse, true)},
           {"--sparse_rate", "FRACTION", "Of the weights (default: 0.5)", store_fraction(settings.sparse_rate)},
           {"--pattern", "NAME", "unstruction (default), or nv24 for two of every four",
            store_choice(settings.pattern, {"unstruction", "nv24"})},
       }},
      {"Accepted, but not needed",
       {
           {"--bins", "N", "Histograms have 1024 bins for each power of two", store_count(settings.bins)},
           {"--optim_transformer", "", "Transformers need no step of their own", assign(options.is_transformer, true)},
           {"--model_type", "NAME", "unet: likewise", store_choice(settings.model_type, {"unet"})},
           {"--local_rank,--local-rank", "N", "What torch.distributed.launch adds without --use_env", ignore},
       }},
      engine_flags(job.engine),
  };
}

/// The one long flag that starts with `word`, or else `word`.
std::string completed(const std::string& word, const std::vector<FlagGroup>& groups) {
  std::vector<std::string> names{"--help"};
  for (const FlagGroup& group : groups) {
    if (group.title == "Engine") continue;  // So that what was unambiguous for Dipoorlet stays so.
    for (const Flag& flag : group.flags) names.push_back(split(flag.names, ',').back());
  }
  std::erase_if(names, [&](const std::string& name) { return !name.starts_with(word); });
  return names.size() == 1 ? names.front() : word;
}

/// Python's argparse takes the start of a flag's name for the flag, and several values after --skip_layers.
Invocation spelled_out(Invocation invocation, const std::vector<FlagGroup>& groups) {
  std::vector<std::string> arguments;
  bool lists_layers = false;
  for (std::string& argument : invocation.arguments) {
    if (argument.starts_with("--") && argument.size() > 2) {
      const std::size_t length = std::min(argument.find('='), argument.size());
      argument.replace(0, length, completed(argument.substr(0, length), groups));
    }
    if (argument.starts_with('-')) {
      lists_layers = argument == "--skip_layers";
    } else if (lists_layers && arguments.back() != "--skip_layers") {
      arguments.emplace_back("--skip_layers");
    }
    arguments.push_back(argument);
  }
  invocation.arguments = std::move(arguments);
  return invocation;
}

void choose_refinement(const Settings& settings, QuantizeOptions& job) {
  RefinementOptions& refinement = job.refinement;
  if (settings.drop && !settings.brecq) warn("--drop does nothing without --brecq.");
  if (settings.sparse) {
    refinement.rounding = Rounding::Gptq;
    refinement.two_of_four = settings.pattern == "nv24";
    refinement.sparsity = refinement.two_of_four ? 0 : settings.sparse_rate;
  } else if (settings.brecq || settings.adaround) {
    const Rounding by_blocks = settings.drop ? Rounding::QDrop : Rounding::Brecq;
    refinement.rounding = settings.brecq ? by_blocks : Rounding::AdaRound;
    refinement.steps = settings.ada_epochs * ceil_div(job.data.max_samples, settings.ada_batch);
  }
}

void apply(Settings& settings, DipoorletOptions& options) {
  QuantizeOptions& job = options.quantize;
  job.effort = Effort::Fast;
  job.calibrator = settings.method == "mse" ? "octav" : settings.method;
  if (settings.method == "hist") job.calibrator = formatted("percentile:{:.10g}", 100 * settings.threshold);
  if (settings.winograd && job.target == "stpu") job.target = "stpu:winograd";
  choose_refinement(settings, job);
  if (options.folder.empty()) options.folder = options.model.parent_path() / "results";
  const bool is_unet = !settings.model_type.empty();
  options.is_transformer = options.is_transformer || is_unet;
  options.writes_operator_form = settings.format == "qop" && !is_unet;
  settings.lists_layers = settings.lists_layers && !is_unet;
}

}  // namespace

ExitStatus dipoorlet_command(const Invocation& invocation) {
  DipoorletOptions options{.arguments = joined(invocation.arguments, " ")};
  Settings settings;
  const std::vector<FlagGroup> groups = flags_for(options, settings);
  if (!parse_flags(spelled_out(invocation, groups), groups)) return ExitStatus::Done;
  apply(settings, options);

  join_launched_processes(settings.shares_job);
  const DipoorletResult result = run_dipoorlet(options);
  if (!is_first_rank()) return ExitStatus::Done;
  if (settings.lists_layers) print(joined(result.layer_lines, "\n") + '\n');
  print(joined(result.output_lines, "\n") + "\n\n");
  print(as_text(result.quantized));
  for (const std::string& sentence : result.quantized.warnings) warn("{}", sentence);
  return result.quantized.passed ? ExitStatus::Done : ExitStatus::Missed;
}

}  // namespace octile::cli
