#include "engine/compiler/compiler.h"

#include <algorithm>

#include "core/tensors.h"
#include "engine/compiler/passes.h"
#include "engine/compiler/rules.h"
#include "graph/edit.h"
#include "graph/fp16_verdicts.h"

namespace octile::compiler {
namespace {

constexpr std::size_t kMostNodesInError = 10;

const Rule* find_rule(const Node& node, std::initializer_list<std::span<const Rule>> families) {
  for (const std::span<const Rule> rules : families) {
    const auto rule =
        std::ranges::find_if(rules, [&](const Rule& row) { return node.op == row.op && node.domain == row.domain; });
    if (rule != rules.end()) return &*rule;
  }
  return nullptr;
}

void lower_node(Lowering& lowering, const Node& node, const Backend& backend, const EngineOptions& options) {
  const Rule* rule = find_rule(node, {weighted_rules(), rounding_rules(), window_rules(), arithmetic_rules(),
                                      movement_rules(), logic_rules(), attention_rules(), recurrent_rules(),
                                      dynamic_rules(), packed_rules(), generation_rules(), composite_rules()});
  if (!rule) {
    rule = find_rule(node, {indexing_rules()});
    require(rule != nullptr, "the engine has no kernel for {}{}{}", node.domain, node.domain.empty() ? "" : ".",
            node.op);
    const bool is_little_work = is_one_of(node, {"CumSum", "Tile", "Trilu"});
    require(is_little_work || !backend.uses_host_memory() || !options.allow_fallback,
            "on the CPU, ONNX Runtime has the quicker kernel for it");
  }
  const std::vector<Op>& ops = lowering.flow().ops;
  const std::size_t first = ops.size();
  lowering.begin(node);
  rule->lower(lowering);
  for (const Op& op : std::span(ops).subspan(first)) {
    if (op.moves()) continue;  // Every back end copies.
    Step step = as_step(op);
    if (op.elementwise() && op.elementwise()->activation.kind == Activation::Kind::PRelu) {
      step.operation = Elementwise{Elementwise::Op::Mul};
    }
    if (std::optional<std::string> reason = backend.refusal(step)) throw Unsupported{*std::move(reason)};
  }
}

/// Returns nothing, and adds to `fallbacks`, unless every node can be lowered.
std::optional<Flow> lower(const Model& model, const GeneralModel& whole, const Backend& backend,
                          const EngineOptions& options, WeightCache& weights, Fallbacks& fallbacks) {
  Lowering lowering(model, whole, backend.uses_host_memory() ? FloatPrecision::Fp32 : options.float_precision,
                    options.float_precision == FloatPrecision::Fp32, backend, weights);
  bool complete = true;
  for (const Node& node : model.graph.nodes) {
    try {
      lower_node(lowering, node, backend, options);
    } catch (Unsupported& unsupported) {
      fallbacks.emplace(node.name, std::move(unsupported.reason));
      complete = false;
    }
  }
  return complete ? std::optional(lowering.finish()) : std::nullopt;
}

bool is_quantized_product(const Op& op) {
  if (std::holds_alternative<PackedProduct>(op.operation)) return true;
  const auto* convolution = std::get_if<Convolution>(&op.operation);
  return convolution && has_levels(convolution->weights.type());
}

PlacedProgram optimize_and_place(Flow flow, const Model& model, const Backend& backend, FloatPrecision precision,
                                 WeightCache& weights) {
  // FP32 products would take most of a quantized model's time on a GPU. Float models are held to the letter.
  const bool halves = precision == FloatPrecision::Auto && !backend.uses_host_memory() &&
                      (std::ranges::any_of(flow.ops, is_quantized_product) || has_fp16_verdicts(model));
  read_planes_in_place(flow, backend);
  cancel_reshapes(flow);
  recognize_normalizations(flow, backend);
  recognize_attention(flow, backend, halves);
  separate_heads(flow);
  cancel_reshapes(flow);
  share_heads(flow);
  split_rotations(flow);
  recognize_activations(flow, backend);
  shrink_broadcasts(flow);
  share_equal_ops(flow);
  nest_concatenations(flow);
  hoist_activations(flow);
  hoist_factors(flow);
  hoist_into_parts(flow);
  split_gates(flow, weights);
  // A batch normalization of tokens lies between two Reshapes.
  for (int turn = 0; turn < 2; ++turn) {
    fuse(flow, backend);
    absorb_reshapes(flow);
  }
  expand_prelus(flow);
  if (halves) multiply_in_halves(flow, model, backend);
  choose_formats(flow, backend);
  fuse(flow, backend);  // Now that writers round, a clip between two equal roundings is next to its writer.
  if (halves) store_in_halves(flow, model);
  merge_projections(flow, backend, weights);
  merge_gates(flow, backend, weights);
  merge_packed_products(flow);
  unfold_patches(flow);
  absorb_gains(flow, backend);
  round_rows(flow);
  weigh_reductions(flow, backend);
  link_chains(flow, backend);
  round_early(flow);
  merge_shuffles(flow);
  expand_convolutions(flow, weights);
  return place(std::move(flow));
}

/// Why a part that has all its kernels is still better off in ONNX Runtime; null if it is not.
const char* reason_to_leave(const Flow& flow, const Backend& backend, bool alone) {
  const bool host = backend.uses_host_memory();
  const auto pays = [&](const Op& op) {
    return op.generates() || is_quantized_product(op) || (!host && std::holds_alternative<Convolution>(op.operation));
  };
  if (std::ranges::any_of(flow.ops, pays) || (alone && !host)) return nullptr;
  if (host) return "no INT8 convolution is next to it, and on the CPU ONNX Runtime is as fast in float";
  return "it is next to a fallback, and is too little work to move to the device";
}

[[noreturn]] void fail_for_fallbacks(const Model& model, const Fallbacks& fallbacks) {
  std::string list;
  std::size_t listed = 0;
  for (const Node& node : model.graph.nodes) {
    const auto found = fallbacks.find(node.name);
    if (found == fallbacks.end() || ++listed > kMostNodesInError) continue;
    list += formatted("\n  {} '{}': {}", node.op, node.name, found->second);
  }
  if (listed > kMostNodesInError) list += formatted("\n  and {} more", listed - kMostNodesInError);
  fail_input("Cannot run '{}' without the fallback. Allow it, or replace these nodes:{}", model.source, list);
}

void leave(const Part& part, const std::string& reason, Fallbacks& fallbacks) {
  for (const std::string& node : part.members) fallbacks.emplace(node, reason);
}

/// Joins the parts around each tensor that only ONNX Runtime can hold, such as a sequence or one of unknown type.
void keep_opaque_tensors_inside(const std::vector<Part>& parts, Fallbacks& fallbacks) {
  for (std::size_t i = 0; i + 1 < parts.size(); ++i) {
    const std::vector<TensorSpec>& outputs = parts[i].model.graph.outputs;
    for (const TensorSpec& tensor : outputs) {
      const auto reads = [&](const Part& part) {
        return std::ranges::find(part.model.graph.inputs, tensor.name, &TensorSpec::name) !=
               part.model.graph.inputs.end();
      };
      if (can_cross_between_parts(tensor) || std::none_of(parts.begin() + i + 1, parts.end(), reads)) continue;
      leave(parts[i + 1], formatted("it lies between nodes that share '{}', whose type is unknown", tensor.name),
            fallbacks);
    }
  }
}

/// A model's parts, with a flow for each that is native.
struct Cut {
  std::vector<Part> parts;
  std::vector<std::optional<Flow>> flows;
  Fallbacks fallbacks;
};

Cut cut_and_lower(const GeneralModel& whole, const Backend& backend, const EngineOptions& options,
                  WeightCache& weights) {
  Fallbacks fallbacks;
  // A cut can take a grid from a convolution's input, so repeat until no more nodes leave. Three rounds are usual.
  for (;;) {
    const std::size_t before = fallbacks.size();
    Cut cut{partition(whole.model, fallbacks)};
    for (const Part& part : cut.parts) {
      cut.flows.push_back(part.native ? lower(part.model, whole, backend, options, weights, fallbacks) : std::nullopt);
      if (!cut.flows.back() || !options.allow_fallback) continue;
      if (const char* reason = reason_to_leave(*cut.flows.back(), backend, cut.parts.size() == 1))
        leave(part, reason, fallbacks);
    }
    if (fallbacks.size() == before) keep_opaque_tensors_inside(cut.parts, fallbacks);
    if (fallbacks.size() > before && options.allow_fallback) continue;
    cut.fallbacks = std::move(fallbacks);
    return cut;
  }
}

/// Throws MustBeFixed for the first node that falls back only because its sizes vary.
void require_no_more_fallbacks(const GeneralModel& general, const Fallbacks& fallbacks, const GeneralModel& fixed,
                               const Fallbacks& unavoidable, bool strict) {
  NameTable kept;
  for (const Node& node : fixed.model.graph.nodes) kept.add(node.name);
  for (const Node& node : general.model.graph.nodes) {
    if (!fallbacks.contains(node.name) || unavoidable.contains(node.name) || !(strict || kept.contains(node.name)))
      continue;
    // A late part serves these better than a program for each shape.
    const auto is_late = [&](const std::string& input) { return general.has_late_shape(input); };
    if (!strict && std::ranges::any_of(node.inputs, is_late)) continue;
    MustBeFixed demand;
    for (const std::string& input : node.inputs) {
      if (const Sizes* shape = general.shapes.find(input)) std::ranges::copy(*shape, std::back_inserter(demand.sizes));
    }
    throw demand;
  }
}

}  // namespace

Fallbacks find_fallbacks(const SampledModel& sampled, InputSizes inputs, const Backend& backend,
                         const EngineOptions& options) {
  WeightCache weights;
  const GeneralModel general = generalize(sampled, inputs);
  Fallbacks fallbacks = cut_and_lower(general, backend, options, weights).fallbacks;
  for (const Node& node : general.model.graph.nodes) {
    if (!fallbacks.contains(node.name)) continue;
    for (const std::string& name : node.absorbed) fallbacks.emplace(name, fallbacks.at(node.name));
  }
  return fallbacks;
}

CompiledModel compile(const SampledModel& sampled, InputSizes inputs, const Backend& backend,
                      const EngineOptions& options, WeightCache& weights) {
  for (;;) {
    GeneralModel general = generalize(sampled, inputs);
    try {
      Cut cut = cut_and_lower(general, backend, options, weights);
      if (!cut.fallbacks.empty() && inputs.vary()) {
        InputSizes fixed_inputs = inputs.at_sample();
        const GeneralModel fixed = generalize(sampled, fixed_inputs);
        require_no_more_fallbacks(general, cut.fallbacks, fixed,
                                  cut_and_lower(fixed, backend, options, weights).fallbacks, !options.allow_fallback);
      }
      if (!options.allow_fallback && !cut.fallbacks.empty()) fail_for_fallbacks(general.model, cut.fallbacks);
      std::vector<Segment> segments;
      for (std::size_t i = 0; i < cut.parts.size(); ++i) {
        Segment& segment = segments.emplace_back(std::move(cut.parts[i].model));
        if (std::optional<Flow>& flow = cut.flows[i])
          segment.native =
              optimize_and_place(*std::move(flow), general.model, backend, options.float_precision, weights);
      }
      return {std::move(inputs), std::move(general), std::move(segments), std::move(cut.fallbacks)};
    } catch (const MustBeFixed& demand) {
      inputs.fix(demand);
    }
  }
}

}  // namespace octile::compiler
