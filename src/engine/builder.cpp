#include "engine/builder.h"

#include <algorithm>

#include "core/hash.h"
#include "core/tensors.h"
#include "engine/compiler/compiler.h"
#include "engine/compiler/late_part.h"
#include "engine/layers.h"
#include "graph/edit.h"
#include "graph/engine_operators.h"
#include "graph/fused.h"
#include "graph/onnx_io.h"
#include "graph/packed.h"
#include "graph/qlinear.h"
#include "graph/simplify.h"

namespace octile {
namespace {

/// Each late part is analyzed again with all that follows it, and costs a trip to the host.
constexpr int kMostNesting = 8;

/// Once QLinear operators are expanded, all that the INT8 kernels can take is marked so.
bool has_int8_work(const Graph& graph) {
  bool found = false;
  for_each_node(graph, [&](const Node& node) {
    found |= is_one_of(node, {"DequantizeLinear", "MatMulInteger"}) || is_packed_product(node) ||
             is_packed_lookup(node) || node.domain == kEngineDomain;
  });
  return found;
}

OrtOptions ort_options(const EngineOptions& options) {
  return {.threads = options.threads, .operator_libraries = options.operator_libraries, .containers = true};
}

std::uint64_t hash_model(const Model& model, std::uint64_t seed) {
  TensorMap weights;
  seed = hash_text(serialize_without_weights(model, weights), seed);
  return hash_tensors(weights, seed);
}

void forget_dimensions(Graph& graph) {
  graph.specs.clear();
  for (std::vector<TensorSpec>* specs : {&graph.inputs, &graph.outputs}) {
    for (TensorSpec& spec : *specs) {
      std::ranges::fill(spec.shape, -1);
      spec.dim_names.clear();
    }
  }
}

}  // namespace

PreparedModel prepare_model(Model model, const Backend& backend, const EngineOptions& options) {
  expand_quantized_operators(model);
  Model plain = model;
  expand_fused_operators(plain);
  if (backend.uses_host_memory() && options.allow_fallback && !has_int8_work(plain.graph)) return {std::move(model)};
  simplify(plain, evaluate_constants);
  if (join_packed_weights(plain)) simplify(plain, evaluate_constants);
  return {std::move(plain), true};
}

compiler::Fallbacks find_fallbacks(const Model& prepared, const InputShapes& shapes, const Backend& backend,
                                   const EngineOptions& options) {
  return compiler::find_fallbacks(sample_model(prepared, shapes, evaluate_constants),
                                  InputSizes(prepared.graph.inputs, shapes).at_sample(), backend, options);
}

Builder::Builder(Model model, EngineOptions options, std::shared_ptr<Backend> backend, KernelChoices choices,
                 int nesting)
    : model_(std::move(model)),
      options_(std::move(options)),
      backend_(std::move(backend)),
      nesting_(nesting),
      choices_(std::move(choices)) {
  PreparedModel prepared = prepare_model(model_, *backend_, options_);
  prepared_ = std::move(prepared.model);
  if (!prepared.is_for_engine) whole_model_ = std::make_shared<const OrtSession>(prepared_, ort_options(options_));
}

KernelChoices Builder::kernel_choices() const {
  const std::scoped_lock lock(mutex_);
  KernelChoices all = choices_;
  for (const auto& [hash, part] : late_parts_) {
    if (const std::shared_ptr<const Session> session = part.lock()) all.merge(session->kernel_choices());
  }
  return all;
}

StageList Builder::build(const InputShapes& shapes) {
  StageList schedule{.source = model_.source, .fallback_options = ort_options(options_)};
  if (whole_model_) {
    schedule.stages.push_back({.model = prepared_, .fallback = whole_model_});
    return schedule;
  }
  const SampledModel sampled = sample_model(prepared_, shapes, evaluate_constants);

  const std::scoped_lock lock(mutex_);
  compiler::CompiledModel compiled =
      compiler::compile(sampled, InputSizes(prepared_.graph.inputs, shapes), *backend_, options_, weights_);
  if (has_fixed_shapes()) weights_ = {};
  const Graph& graph = compiled.general.model.graph;
  for (const TensorSpec& output : graph.outputs) {
    if (const Tensor* value = graph.constant(output.name)) schedule.constant_outputs[output.name] = *value;
  }
  std::erase_if(fallbacks_, [](const auto& entry) { return entry.second.expired(); });
  std::erase_if(late_parts_, [](const auto& entry) { return entry.second.expired(); });
  schedule.varying = VaryingConstants(compiled);
  schedule.fallbacks = std::move(compiled.fallbacks);
  for (compiler::Segment& segment : compiled.segments) {
    if (segment.native) {
      schedule.stages.push_back(native_stage(segment.model.graph, *segment.native));
      continue;
    }
    const std::optional<compiler::LateSplit> split =
        nesting_ < kMostNesting
            ? compiler::split_off_late_part(segment.model, compiled.general, backend_->uses_host_memory())
            : std::nullopt;
    const Model& early = split ? split->early : segment.model;
    if (!split || !early.graph.nodes.empty()) schedule.stages.push_back(fallback_stage(early));
    if (split) schedule.stages.push_back(late_stage(split->late));
  }
  schedule.sizes = std::move(compiled.inputs);
  schedule.tune = [this](Executable& executable, void* stream) {
    const std::scoped_lock choices_lock(mutex_);
    executable.tune(choices_, stream);
  };
  return schedule;
}

/// Schedules for other shapes, and those of other contexts, often have the same sub-graph and can share its session.
Stage Builder::fallback_stage(const Model& given) {
  Model model = given;
  OrtOptions options = ort_options(options_);
  if (is_little_work(model.graph)) options.threads = 1;
  if (!has_fixed_shapes()) forget_dimensions(model.graph);
  std::weak_ptr<const OrtSession>& known = fallbacks_[hash_model(model, options.threads)];
  std::shared_ptr<const OrtSession> session = known.lock();
  if (!session) known = session = std::make_shared<const OrtSession>(model, options);
  return {.model = given, .fallback = std::move(session)};
}

Stage Builder::late_stage(const Model& model) {
  std::weak_ptr<const Session>& known = late_parts_[hash_model(model, 0)];
  std::shared_ptr<const Session> origin = known.lock();
  if (!origin) known = origin = std::make_shared<const Session>(model, options_, backend_, choices_, nesting_ + 1);
  return {.model = model, .late = std::make_unique<Session>(origin->new_context()), .late_origin = origin};
}

bool Builder::has_fixed_shapes() const { return std::ranges::all_of(model_.graph.inputs, is_static); }

Stage Builder::native_stage(const Graph& graph, compiler::PlacedProgram& placed) {
  const auto port_of = [&](const compiler::Operand& operand) {
    const TensorSpec* spec = graph.spec(operand.tensor);  // A recipe has none.
    return SizedPort{operand.tensor, spec ? spec->type : operand.type, operand.shape};
  };
  Stage stage;
  std::ranges::transform(placed.inputs, std::back_inserter(stage.inputs), port_of);
  std::ranges::transform(placed.outputs, std::back_inserter(stage.outputs), port_of);
  stage.program = std::make_unique<SizedProgram>(placed);
  stage.executable = backend_->compile(stage.program->program(), choices_);
  if (!stage.program->program().varies && backend_->uses_host_memory()) stage.program->drop_weights();
  for (const Step& step : stage.program->program().steps) {
    const std::optional<IndexRange> range = index_range(step);
    if (range && range->indices->buffer < std::ssize(stage.inputs)) stage.indexing_steps.push_back(&step);
  }
  return stage;
}

}  // namespace octile
