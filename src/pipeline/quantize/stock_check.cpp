#include "pipeline/quantize/stock_check.h"

#include <algorithm>

#include "core/error.h"

namespace octile {
namespace {

constexpr std::size_t kMostNodes = 4096;  // It takes time that grows with their square to open a model.
constexpr double kToleratedLossDb = 3;
constexpr double kAmpleDb = 35;

/// Other files are meant for CPUs with VNNI or for accelerators, and may saturate on this machine.
bool is_exact_on_every_cpu(const WeightFormat& weights) {
  return weights.stored_unsigned || !weights.symmetric || weights.limit <= 64;
}

}  // namespace

bool check_in_stock_runtime(QuantizeJob& job) {
  if (job.references.batches.empty() || job.measurable.graph.nodes.size() > kMostNodes) return true;
  const bool is_target = job.target.name.starts_with("ort");
  const bool compares = is_exact_on_every_cpu(job.target.weights);
  Testbed testbed = job.testbed;
  testbed.runtime.stock = true;
  const References first{{job.references.batches[0]}, {job.references.results[0]}};
  std::vector<OutputQuality> qualities;
  try {
    qualities = measure(testbed, compares ? job.references : first, quantized_model(job, job.measurable)).qualities();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::BadInput) throw;
    job.result.warnings.push_back(
        formatted("ONNX Runtime with its default options does not run the quantized model. {}", error.what()));
    return !is_target;
  }
  bool usable = true;
  for (const OutputQuality& stock : qualities) {
    const auto checked = std::ranges::find(job.result.outputs, stock.name, &OutputQuality::name);
    if (!compares || checked == job.result.outputs.end() || checked->collapsed) continue;
    if (stock.sqnr_db >= std::min(checked->sqnr_db - kToleratedLossDb, kAmpleDb)) continue;
    job.result.warnings.push_back(formatted(
        "In ONNX Runtime with its default options, the output '{}' keeps {:.1f} dB in place of {:.1f}: one of its "
        "rewrites changes the result. Run the model there with ORT_DISABLE_ALL, or with Octile's engine.",
        stock.name, stock.sqnr_db, checked->sqnr_db));
    usable = usable && !(is_target && stock.collapsed);
  }
  return usable;
}

}  // namespace octile
