#include "pipeline/dipoorlet/dipoorlet.h"

#include <sys/resource.h>

#include <array>
#include <ctime>
#include <iterator>
#include <limits>
#include <set>

#include "core/collective.h"
#include "core/error.h"
#include "core/files.h"
#include "core/text.h"
#include "data/data_files.h"
#include "engine/session.h"
#include "graph/model_files.h"
#include "graph/onnx_io.h"
#include "pipeline/dipoorlet/profile.h"
#include "pipeline/quantize/stages.h"
#include "quant/model/layers.h"
#include "quant/plan/qdq_writer.h"
#include "targets/targets.h"
#include "targets/vendors/vendor.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kWorstShown = 10;
constexpr const char* kModelName = "quant_model.onnx";
constexpr const char* kOperatorModelName = "qop_model.onnx";
constexpr const char* kActivationRangesName = "act_clip_val.json";
constexpr const char* kWeightRangesName = "weight_clip_val.json";

/// Of the ranges of activations and of weights, and of the cosines of layers and of outputs.
std::array<std::string, 4> rank_file_names(int rank) {
  std::array<std::string, 4> names{kActivationRangesName, kWeightRangesName, "layer_res.json", "model_res.json"};
  for (std::string& name : names) name += formatted(".rank{}", rank);
  return names;
}

/// Dipoorlet writes a float model after each step, and the last is deployed. Here each name holds that last one.
std::vector<std::string> step_model_names(const DipoorletOptions& options) {
  const RefinementOptions& refinement = options.quantize.refinement;
  std::vector<std::string> names;
  if (options.is_transformer) names.emplace_back("optim_model.onnx");
  if (options.corrects_biases) names.emplace_back("update_bias_model.onnx");
  if (options.equalizes) names.emplace_back("weight_equal_model.onnx");
  if (refinement.reestimate_batch_norm) names.emplace_back("update_bn_model.onnx");
  if (refinement.rounding == Rounding::AdaRound) names.emplace_back("adaround.onnx");
  if (refinement.rounding == Rounding::Brecq || refinement.rounding == Rounding::QDrop)
    names.emplace_back("brecq.onnx");
  if (refinement.sparsity > 0 || refinement.two_of_four) names.emplace_back("sparse_quant.onnx");
  return names;
}

std::vector<Range> channel_ranges(const Tensor& values, int axis) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  std::vector<Range> ranges(axis < 0 ? 1 : values.shape()[axis], {kLargest, -kLargest});
  const std::span<const float> all = values.values<float>();
  for_each_run(values.shape(), axis, [&](std::int64_t channel, std::int64_t first, std::int64_t count) {
    const auto [low, high] = std::ranges::minmax(all.subspan(first, count));
    ranges[channel] = {std::min(ranges[channel].low, low), std::max(ranges[channel].high, high)};
  });
  return ranges;
}

int channel_axis(const Graph& graph, const Node& node, const std::string& constant) {
  const auto layout = weight_layout(graph, node);
  if (layout && node.inputs[layout->input] == constant) return layout->axis;
  return graph.constant(constant)->shape().empty() ? -1 : 0;
}

Document activation_ranges(const Deployment& deployment) {
  Document ranges;
  for (const RangedTensor& tensor : deployment.tensors) {
    ranges.add(tensor.name, number_list({tensor.range.low, tensor.range.high}));
  }
  return ranges;
}

Document weight_ranges(const Deployment& deployment) {
  const Graph& graph = deployment.model.graph;
  Document ranges;
  std::set<std::string> listed;
  for (const Node& node : graph.nodes) {
    if (!deployment.weights.contains(node.name)) continue;
    for (const std::string& input : node.inputs) {
      if (!is_finite_constant(graph.constant(input)) || !listed.insert(input).second) continue;
      std::vector<float> lows;
      std::vector<float> highs;
      for (const Range& range : channel_ranges(*graph.constant(input), channel_axis(graph, node, input))) {
        lows.push_back(range.low);
        highs.push_back(range.high);
      }
      ranges.add(input, Document::list({number_list(lows), number_list(highs)}));
    }
  }
  return ranges;
}

/// How much of one scale for all of a Conv's weights its average channel uses.
std::vector<std::string> channel_shares(const Deployment& deployment) {
  std::vector<std::string> lines;
  for (const Node& node : deployment.model.graph.nodes) {
    const auto found = deployment.weights.find(node.name);
    if (!node.is("Conv") || found == deployment.weights.end()) continue;
    const Range whole = extremes_of(found->second.values);
    const std::vector<Range> ranges = channel_ranges(found->second.values, 0);
    double sum = 0;
    for (const Range& range : ranges) sum += range.high - range.low;
    const double share =
        whole.high > whole.low ? sum / static_cast<double>(ranges.size()) / (whole.high - whole.low) : 1;
    lines.push_back(formatted("{}: mean channel range / tensor range = {:.3f}", node.name, share));
  }
  return lines;
}

void describe_profile(const RankProfile& profile, DipoorletResult& result) {
  const auto line_for = [](const Cosines& layer) { return formatted("  {:.5f}  {}", layer.mean, layer.tensor); };
  result.layer_lines = {"Mean cosine of each quantized node's output:"};
  for (const Cosines& layer : profile.layers) result.layer_lines.push_back(line_for(layer));
  std::vector<Cosines> worst = profile.layers;
  std::ranges::stable_sort(worst, {}, &Cosines::mean);
  worst.resize(std::min(worst.size(), kWorstShown));
  result.output_lines = {"Lowest cosines:"};
  for (const Cosines& layer : worst) result.output_lines.push_back(line_for(layer));
  for (const Cosines& output : profile.outputs) {
    result.output_lines.push_back(
        formatted("Output {}: mean cosine {:.5f}, least {:.5f}", output.tensor, output.mean, output.least));
  }
}

std::string log_name() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 64> name{};
  return {name.data(),
          std::strftime(name.data(), name.size(), "log-%Y-%m-%d-%H:%M:%S.txt", ::localtime_r(&now, &local))};
}

fs::path float_output_file(fs::path folder, const std::string& tensor, std::int64_t position) {
  folder /= "output";
  // A name from a model must not lead out of the output folder.
  for (const fs::path& part : fs::path(tensor).relative_path()) folder /= part == ".." ? "__" : part;
  return folder / formatted("onnx-output-{}.bin", position);
}

/// Their names are known only once the model and the samples are.
void check_float_outputs(const Request& request, const Workbench& bench) {
  std::vector<fs::path> files;
  for (const TensorSpec& output : bench.model.graph.outputs) {
    for (std::int64_t i = 0; i < bench.samples.value().dataset.size; ++i)
      files.push_back(float_output_file(request.output.parent_path(), output.name, i));
  }
  refuse_overwriting(files, model_files(request.source));
  refuse_overwriting(files, data_files(request.options.data));
}

/// Writes what Dipoorlet does beside the Q/DQ model and the target's files.
class FolderWriter {
 public:
  FolderWriter(const Request& request, const Workbench& bench, const Candidate& candidate,
               const DipoorletOptions& options)
      : folder_(request.output.parent_path()),
        bench_(bench),
        candidate_(candidate),
        options_(options),
        deployment_(deployment_of(
            export_of(request, bench, candidate, planned_float_model(bench.model, candidate.plan), {}), bench.target)) {
  }

  [[nodiscard]] const std::vector<fs::path>& files() const { return files_; }

  void write_ranges() {
    write(kActivationRangesName, activation_ranges(deployment_).json());
    write(kWeightRangesName, weight_ranges(deployment_).json());
  }

  void write_rank_files(const std::vector<RankProfile>& profiles) {
    const std::string activations = activation_ranges(deployment_).json();
    const std::string weights = weight_ranges(deployment_).json();
    for (int rank = 0; const RankProfile& profile : profiles) {
      Document layers;
      Document outputs;
      for (const Cosines& layer : profile.layers) layers.add(layer.tensor, layer.mean);
      for (const Cosines& output : profile.outputs)
        outputs.add(output.tensor, number_list({output.mean, output.least}));
      const auto names = rank_file_names(rank++);
      write(names[0], activations);
      write(names[1], weights);
      write(names[2], layers.json());
      write(names[3], outputs.json());
    }
  }

  void write_models() {
    for (const std::string& name : step_model_names(options_)) save_model(deployment_.model, listed(name));
    if (!options_.writes_operator_form) return;
    const Target target = find_target("ort:qlinear");
    const Statistics& statistics = candidate_.basis->statistics;
    const Choices choices{.calibrator = candidate_.choices.calibrator, .float_nodes = candidate_.choices.float_nodes};
    Model model =
        apply_plan(deployment_.model, make_plan(deployment_.model.graph, target, statistics, choices), target.weights);
    target.finish(model, statistics);
    save_model(model, listed(kOperatorModelName));
  }

  void write_float_outputs() const {
    Session session(bench_.measurable, bench_.gather.engine);
    std::int64_t position = 0;
    for_each_batch(bench_.samples.value().dataset, bench_.measurable.graph.inputs, 1, bench_.testbed.threads,
                   [&](const Batch& batch) {
                     const TensorMap results = session.run(batch.feed);
                     for (const TensorSpec& output : bench_.model.graph.outputs) {
                       if (!results.contains(output.name)) continue;
                       const fs::path file = float_output_file(folder_, output.name, position);
                       fs::create_directories(file.parent_path());
                       const Tensor values = cast(results.at(output.name), DataType::Float32);
                       write_file(file, {static_cast<const char*>(values.data()), values.byte_size()});
                     }
                     ++position;
                   });
    for (const TensorSpec& output : bench_.model.graph.outputs) {
      // An earlier job may have had more samples.
      for (std::int64_t i = position; fs::remove(float_output_file(folder_, output.name, i));) ++i;
    }
  }

  void write_log(const DipoorletResult& result) {
    std::vector<std::string> lines{"Arguments: " + options_.arguments, "Ranges:"};
    for (const RangedTensor& tensor : deployment_.tensors) {
      lines.push_back(formatted("  {} {} {}", tensor.name, tensor.range.low, tensor.range.high));
    }
    append(lines, result.layer_lines);
    append(lines, result.output_lines);
    if (!bench_.target.weights.per_channel) append(lines, channel_shares(deployment_));
    append(lines, result.quantized.notes);
    for (const std::string& warning : result.quantized.warnings) lines.push_back("warning: " + warning);
    write(log_name(), joined(lines, "\n") + '\n');
  }

 private:
  const fs::path& listed(const std::string& name) { return files_.emplace_back(folder_ / name); }
  void write(const std::string& name, const std::string& text) { write_file(listed(name), text); }

  fs::path folder_;
  std::vector<fs::path> files_;
  const Workbench& bench_;
  const Candidate& candidate_;
  const DipoorletOptions& options_;
  Deployment deployment_;
};

std::vector<fs::path> other_outputs(const DipoorletOptions& options) {
  std::vector<std::string> models = step_model_names(options);
  if (options.writes_operator_form) models.emplace_back(kOperatorModelName);
  std::vector<fs::path> files{options.folder / kActivationRangesName, options.folder / kWeightRangesName};
  for (const std::string& name : models)
    std::ranges::copy(with_external_data(options.folder / name), std::back_inserter(files));
  for (int rank = 0; rank < world().size(); ++rank) {
    for (const std::string& name : rank_file_names(rank)) files.push_back(options.folder / name);
  }
  return files;
}

/// A set keeps each of its files open, and there are four for each process.
void allow_many_open_files() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

Request request_for(const DipoorletOptions& options) {
  fs::create_directories(options.folder);
  Imitation imitation{options.folder, other_outputs(options)};
  if (options.equalizes) imitation.methods.insert(Method::Equalization);
  if (options.corrects_biases) imitation.methods.insert(Method::BiasCorrection);
  return parse_request(options.model, options.folder / kModelName, options.quantize, std::move(imitation));
}

}  // namespace

DipoorletResult run_dipoorlet(const DipoorletOptions& options) {
  const Request request = request_for(options);
  const Workbench bench = prepare(request, read_float_model(request));
  const Candidate candidate = with_records(request, bench, search(request, bench));
  Verdict verdict = check(request, bench, candidate);
  if (const std::int64_t wanted = options.quantize.data.max_samples; verdict.result.samples < wanted) {
    verdict.result.warnings.push_back(formatted("-N asks for {} samples, but '{}' has only {}.", wanted,
                                                options.quantize.data.path.string(), verdict.result.samples));
  }
  const std::vector<RankProfile> profiles = profile_ranks(bench, candidate);
  DipoorletResult result;
  std::optional<FolderWriter> writer;
  allow_many_open_files();
  result.quantized = publish(request, bench, candidate, verdict, [&](const Request& to, const Model&, QuantizeResult&) {
    if (options.saves_float_outputs) check_float_outputs(to, bench);
    writer.emplace(to, bench, candidate, options);
    writer->write_ranges();
    writer->write_models();
    writer->write_rank_files(profiles);
  });
  if (!writer) return result;
  describe_profile(profiles.front(), result);
  // These may be too many for a set. Nothing is deployed from them.
  if (options.saves_float_outputs) writer->write_float_outputs();
  writer->write_log(result);
  std::ranges::copy(writer->files(), std::back_inserter(result.quantized.files));
  return result;
}

}  // namespace octile
