// The stage of the quantize job that takes its scales from a TensorRT calibration cache.

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "core/error.h"
#include "core/hash.h"
#include "core/tensors.h"
#include "core/text.h"
#include "graph/edit.h"
#include "pipeline/quantize/job.h"
#include "quant/model/operator_traits.h"
#include "quant/model/preparation.h"

namespace octile {
namespace {

using Scales = std::map<std::string, float>;

void check_options(const QuantizeJob& job, const std::string& file) {
  const ActivationFormat& format = job.target.activations;
  if (format.kind == ActivationFormat::Kind::Asymmetric || format.power_of_two) {
    fail_input("Cannot use the calibration cache '{}' for the target '{}', whose grids differ. Calibrate with --data.",
               file, job.target.name);
  }
  const Choices& choices = job.candidate.choices;
  if (!job.options.plan.empty() || choices.calibrator.kind != Calibrator::Kind::Auto ||
      !choices.input_calibrators.empty()) {
    fail_input(
        "Cannot combine the calibration cache '{}' with a Plan or a calibrator: it has fixed the scales. "
        "Drop one of them.",
        file);
  }
}

/// Returns whether the cache is known to be whole, so that what it lacks was left out on purpose.
bool check_origin(const QuantizeJob& job, const std::string& file) {
  const std::optional<CacheOrigin> origin = load_origin(file);
  if (!origin) return false;
  const auto is_this_model = [&, plain = hash_graph(job.original.graph)](std::uint64_t hash) {
    return hash == plain || hash == job.model_hash;
  };
  if (std::ranges::none_of(origin->models, is_this_model)) {
    fail_input(
        "The calibration cache '{}' is stale: it was made for other layers or weights than those of '{}'. Give the "
        "float model that was written with it, or calibrate again. If you replaced the cache, delete '{}'.",
        file, job.source.string(), origin_file(file).string());
  }
  return origin->text == hash_text(cache_text(*job.cache));
}

/// Simplification moves some nodes that only rearrange values, and so makes tensors that TensorRT never saw.
void extend_over_rearrangements(const Graph& graph, Scales& scales) {
  const auto extend = [&](const Node& node) {
    if (!has_trait(node, Trait::Permutes)) return;
    if (scales.contains(node.inputs[0])) scales.emplace(node.outputs[0], scales.at(node.inputs[0]));
    if (scales.contains(node.outputs[0])) scales.emplace(node.inputs[0], scales.at(node.outputs[0]));
  };
  std::ranges::for_each(graph.nodes, extend);
  std::for_each(graph.nodes.rbegin(), graph.nodes.rend(), extend);
}

/// The outputs count too: they come last, so a cache that was cut at the end of a line lacks them.
void require_scales(const QuantizeJob& job, const Scales& scales, const std::string& file) {
  const Graph& graph = job.measurable.graph;
  std::vector<std::string> missing = quantized_tensors(graph, place_chosen(graph, job.target, job.candidate.choices));
  for (const TensorSpec& output : job.model.graph.outputs) {
    const bool is_listed = std::ranges::count(missing, output.name) > 0;
    const bool is_judged = std::ranges::count(job.testbed.judged, output.name) > 0;
    if (!is_listed && is_judged && is_float(output.type)) missing.push_back(output.name);
  }
  std::erase_if(missing, [&](const std::string& tensor) { return scales.contains(tensor); });
  if (missing.empty()) return;
  fail_input(
      "The calibration cache '{}' is stale or cut short: it has no scale for {} of '{}', such as '{}'. Give the model "
      "that it was made from, calibrate again, or leave their readers in float with --keep-float.",
      file, counted(std::ssize(missing), "tensor"), job.source.string(), missing.front());
}

bool is_usable(float scale) { return scale > 0 && std::isfinite(127 * scale); }

/// As if each tensor had taken just the two ends of its range.
Statistics statistics_for(const Scales& scales) {
  Statistics statistics;
  for (const auto& [name, scale] : scales) {
    if (!is_usable(scale)) continue;
    add_to_histogram(statistics.tensors[name], Tensor::from<float>({2}, {-127 * scale, 127 * scale}), -1);
  }
  return statistics;
}

}  // namespace

void plan_from_cache(QuantizeJob& job) {
  const std::string file = job.options.from_cache.string();
  check_options(job, file);
  job.cache = load_cache(file);
  const bool is_whole = check_origin(job, file);
  Scales scales(job.cache->scales.begin(), job.cache->scales.end());
  extend_over_rearrangements(job.measurable.graph, scales);
  if (!is_whole) require_scales(job, scales, file);

  job.candidate.statistics = statistics_for(scales);
  job.candidate.choices.calibrator.kind = Calibrator::Kind::MinMax;
  job.plan = make_plan(job.measurable.graph, job.target, job.candidate.statistics, job.candidate.choices);
  job.plan.model_hash = job.model_hash;
  for (TensorPlan& tensor : job.plan.tensors) {
    const auto found = scales.find(tensor.name);
    if (found == scales.end() || !is_usable(found->second)) continue;
    tensor.grid = {.scale = std::max(found->second, job.target.smallest_scale)};
    tensor.clipped_share = 0;
    tensor.reason = "from the calibration cache";
  }
  job.result.notes.push_back(formatted("The scales of {} come from '{}' ({}).",
                                       counted(std::ssize(job.plan.tensors), "tensor"), file, job.cache->header));
  follow_plan(job);
}

}  // namespace octile
