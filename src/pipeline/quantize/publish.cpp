// The stage of the quantize job that writes its files.

#include <algorithm>

#include "core/collective.h"
#include "core/files.h"
#include "graph/model_files.h"
#include "graph/onnx_io.h"
#include "pipeline/publication.h"
#include "pipeline/quantize/stages.h"
#include "quant/plan/qdq_writer.h"
#include "targets/targets.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

/// With its external data, which is as large as the constants.
std::int64_t size_of(const fs::path& file, const Model& model) {
  std::uintmax_t constants = 0;
  for (const auto& [name, constant] : model.graph.constants) constants += constant.byte_size();
  return static_cast<std::int64_t>(std::max(fs::file_size(file), constants));
}

Publication publication_of(const Request& request, bool passed) {
  Publication publication{.output = request.output, .passed = passed, .inputs = model_files(request.source)};
  std::ranges::copy(inputs_of(request).files, std::back_inserter(publication.inputs));
  if (request.keeps_plan()) publication.inputs.push_back(learned_file(request.plan_file()));
  // Ranges hold only for the float model that was written with them.
  const std::vector<std::string> own = target_file_names(request.target.name);
  if (!request.target.takes_ranges || !fs::exists(request.file_prefix() + own.front())) return publication;
  for (const std::string& name : all_target_file_names()) {
    if (std::ranges::count(own, name) == 0) publication.stale.emplace_back(request.file_prefix() + name);
  }
  return publication;
}

/// `request`, or one for another place if a model that failed its check would replace a good one.
Request destination(Request request, QuantizeResult& result) {
  if (result.passed || !holds_good_model(request.output)) return request;
  const fs::path wanted = request.output;
  if (request.imitation) {
    Imitation& imitation = *request.imitation;
    fs::create_directories(imitation.folder /= "rejected");
    for (fs::path& file : imitation.other_outputs) file = imitation.folder / file.filename();
    request.output = imitation.folder / wanted.filename();
  } else {
    request.output = rejected_file(wanted);
  }
  result.warnings.push_back(rejection_warning(wanted, request.output));
  check_outputs(outputs_of(request), inputs_of(request));
  return request;
}

}  // namespace

TargetExport export_of(const Request& request, const Workbench& bench, const Candidate& candidate,
                       const Model& float_model, const Model& quantized) {
  ShapeMap sample_shapes;
  if (bench.samples) {
    const Batch first = first_batches(bench, 1).front();
    for (const auto& [name, tensor] : first.feed) sample_shapes[name] = tensor.shape();
  }
  const auto feeds = [&bench] {
    constexpr std::int64_t kMostSamples = 32;
    std::vector<TensorMap> some;
    for (const Batch& batch : first_batches(bench, kMostSamples)) some.push_back(batch.feed);
    return some;
  };
  return {.float_model = float_model,
          .quantized_model = quantized,
          .plan = candidate.plan,
          .statistics = candidate.basis->statistics,
          .output = request.output,
          .prefix = request.file_prefix(),
          .calibrator = request.options.calibrator,
          .cache = request.cache ? &*request.cache : nullptr,
          .sample_shapes = std::move(sample_shapes),
          .feeds = bench.samples ? std::function(feeds) : nullptr,
          .as_dipoorlet = request.imitation.has_value()};
}

QuantizeResult publish(const Request& request, const Workbench& bench, const Candidate& candidate,
                       const Verdict& verdict, const WriteMore& write_more) {
  QuantizeResult result = verdict.result;
  result.float_bytes = size_of(request.source, bench.original);
  if (!is_first_rank()) return result;
  const Request to = destination(request, result);
  const Plan& plan = candidate.plan;
  const Model model = quantized_model(bench, candidate, bench.model);
  FileSet files;
  save_model(model, to.output);
  result.quantized_bytes = static_cast<std::int64_t>(files.bytes());
  result.files = {to.output};
  if (to.target.write) {
    // No target reads packed weights in float, and a decoder's are gone by now.
    const Model float_model = to.packs ? bench.model : planned_float_model(bench.model, plan);
    const TargetFiles own = to.target.write(export_of(to, bench, candidate, float_model, model));
    result.files.insert(result.files.end(), own.files.begin(), own.files.end());
    append(result.notes, own.notes);
    append(result.warnings, own.warnings);
    result.next_steps = own.next_steps;
  }
  if (!to.keeps_plan()) {
    save_plan(plan, result.files.emplace_back(to.plan_file()));
    if (has_learned_values(plan)) result.files.push_back(learned_file(to.plan_file()));
  }
  if (to.calibrates()) result.files.push_back(to.statistics_file);
  if (request.may_learn()) files.retire(request.rounding_checkpoint());
  if (write_more) write_more(to, model, result);
  append(result.warnings, publish(files, publication_of(to, result.passed)));
  return result;
}

}  // namespace octile
