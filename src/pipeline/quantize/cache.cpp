#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "core/error.h"
#include "core/hash.h"
#include "core/tensors.h"
#include "core/text.h"
#include "graph/edit.h"
#include "pipeline/quantize/origins.h"
#include "quant/model/operator_traits.h"
#include "quant/model/preparation.h"

namespace octile {
namespace {

using Scales = std::map<std::string, float>;

/// Returns whether the cache is known to be whole, so that what it lacks was left out on purpose.
bool check_origin(const Request& request, const Workbench& bench, const std::string& file) {
  const std::optional<CacheOrigin> origin = load_origin(file);
  if (!origin) return false;
  const auto is_this_model = [&, plain = hash_graph(bench.original.graph)](std::uint64_t hash) {
    return hash == plain || hash == bench.model_hash;
  };
  if (std::ranges::none_of(origin->models, is_this_model)) {
    fail_input(
        "The calibration cache '{}' is stale: it was made for other layers or weights than those of '{}'. Give the "
        "float model that was written with it, or calibrate again. If you replaced the cache, delete '{}'.",
        file, bench.original.source, origin_file(file).string());
  }
  return origin->text == hash_text(cache_text(request.cache.value()));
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

void require_scales(const Workbench& bench, const Scales& scales, const std::string& file) {
  const Graph& graph = bench.measurable.graph;
  std::vector<std::string> missing = quantized_tensors(graph, place_chosen(graph, bench.target, bench.choices));
  std::erase_if(missing, [&](const std::string& tensor) { return scales.contains(tensor); });
  if (missing.empty()) return;
  fail_input(
      "The calibration cache '{}' is stale or cut short: it has no scale for {} of '{}', such as '{}'. Give the model "
      "that it was made from, calibrate again, or leave their readers in float with --keep-float.",
      file, counted(std::ssize(missing), "tensor"), bench.original.source, missing.front());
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

Candidate from_cache(const Request& request, const Workbench& bench) {
  const std::string file = request.options.from_cache.string();
  const CalibrationCache& cache = request.cache.value();
  const bool is_whole = check_origin(request, bench, file);
  Scales scales(cache.scales.begin(), cache.scales.end());
  extend_over_rearrangements(bench.measurable.graph, scales);
  if (!is_whole) require_scales(bench, scales, file);

  Choices choices = bench.choices;
  choices.calibrator.kind = Calibrator::Kind::MinMax;
  Candidate candidate =
      with_choices(bench, {std::make_shared<const Basis>(bench.measurable, statistics_for(scales))}, choices);
  for (TensorPlan& tensor : candidate.plan.tensors) {
    const auto found = scales.find(tensor.name);
    if (found == scales.end() || !is_usable(found->second)) continue;
    tensor.grid = {.scale = std::max(found->second, bench.target.smallest_scale)};
    tensor.clipped_share = 0;
    tensor.reason = "from the calibration cache";
  }
  candidate.remarks.notes.push_back(formatted("The scales of {} come from '{}' ({}).",
                                              counted(std::ssize(candidate.plan.tensors), "tensor"), file,
                                              cache.header));
  return candidate;
}

}  // namespace octile
