// The stage of the quantize job that writes a target's own files.

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/files.h"
#include "pipeline/quantize/job.h"
#include "quant/plan/qdq_writer.h"

namespace octile {
namespace {

/// The engine simulates some vendors' grids in float, so its own precisions say nothing of the accelerator's.
double planned_int8_share(const QuantizeJob& job) {
  std::set<std::string> quantized;
  for (const LayerPlan& layer : job.plan.layers) {
    if (layer.int8 && (layer.weights || layer.op == "MatMul" || layer.op == "Gemm")) quantized.insert(layer.name);
  }
  std::vector<LayerReport> kernels = job.kernels;
  for (LayerReport& kernel : kernels) {
    const auto is_quantized = [&](const std::string& node) { return quantized.contains(node); };
    if (std::ranges::any_of(kernel.nodes, is_quantized)) kernel.precision = "int8";
  }
  return kernels.empty() ? job.result.int8_mac_share : int8_mac_share(kernels);
}

}  // namespace

void check_target(const QuantizeJob& job) {
  if (!job.target.takes_ranges) return;
  const QuantizeOptions& options = job.options;
  if (options.refinement.weight_bits != 8 || options.refinement.activation_bits != 8) {
    fail_input("The files of the target '{}' hold only 8-bit grids. Drop --bits.", job.target.name);
  }
  if (!options.plan.empty() && options.data.path.empty()) {
    fail_input(
        "The files of the target '{}' also need ranges for the tensors that the Plan leaves in float. Add --data.",
        job.target.name);
  }
}

std::string file_prefix(const QuantizeJob& job) { return job.file_prefix.value_or(beside(job.output, ".").string()); }

TargetExport export_of(const QuantizeJob& job, const Model& float_model, const Model& quantized) {
  ShapeMap sample_shapes;
  if (!job.references.batches.empty()) {
    for (const auto& [name, tensor] : job.references.batches.front().feed) sample_shapes[name] = tensor.shape();
  }
  return {.float_model = float_model,
          .quantized_model = quantized,
          .plan = job.plan,
          .statistics = job.candidate.statistics,
          .output = job.output,
          .prefix = file_prefix(job),
          .calibrator = job.options.calibrator,
          .cache = job.cache ? &*job.cache : nullptr,
          .sample_shapes = std::move(sample_shapes)};
}

void write_target_files(QuantizeJob& job, const Model& quantized) {
  if (!job.target.write) return;
  if (job.target.takes_ranges) job.result.int8_mac_share = planned_int8_share(job);
  const TargetFiles own = job.target.write(export_of(job, planned_float_model(job.model, job.plan), quantized));
  job.result.files.insert(job.result.files.end(), own.files.begin(), own.files.end());
  append(job.result.notes, own.notes);
  append(job.result.warnings, own.warnings);
}

}  // namespace octile
