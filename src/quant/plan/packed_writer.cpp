#include "quant/plan/packed_writer.h"

#include <algorithm>
#include <bit>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/onnx_io.h"
#include "graph/packed.h"
#include "graph/simplify.h"
#include "quant/plan/learned.h"
#include "quant/plan/weights.h"

namespace octile {
namespace {

constexpr std::int64_t kOpsetOfBlocks = 21;

class PackedWriter {
 public:
  explicit PackedWriter(std::span<const PackedPlan> plans) {
    for (const PackedPlan& plan : plans) plans_[plan.name] = &plan;
  }

  void visit(Site& site) {
    for (std::size_t i = 0; i < site.node.inputs.size(); ++i) {
      const auto found = plans_.find(site.node.inputs[i]);
      if (found == plans_.end()) continue;
      const PackedPlan& plan = *found->second;
      const Shape shape = site.known.constant(plan.name)->shape();
      if (plan.is_table && i == 0 && site.node.is("Gather") && site.node.integer("axis", 0) == 0)
        return look_up(site, plan, shape);
      site.node.inputs[i] = dequantized(site, plan, shape);
    }
  }

 private:
  struct Stored {
    std::string levels;
    std::string scales;
    DataType scale_type = DataType::Float32;
  };

  /// In the main graph, so that every branch reads one copy.
  const Stored& stored(Site& site, const PackedPlan& plan, const Shape& shape) {
    Stored& names = stored_[plan.name];
    if (!names.levels.empty()) return names;
    Tensor levels = viewed_as(plan.levels, plan.bits == 4 ? kInt4 : DataType::Int8, shape);
    // Gather takes no 4-bit type.
    if (plan.is_table && plan.bits == 4)
      levels = viewed_as(stored_levels(unsigned_levels(levels), kUInt4), DataType::UInt8, {shape[0], shape[1] / 2});
    return names = {add_constant(site.model.graph, site.names, plan.name + "_quantized", levels),
                    add_constant(site.model.graph, site.names, plan.name + "_scale", plan.scales), plan.scales.type()};
  }

  static std::string float_scales(Site& site, const Stored& names) {
    if (names.scale_type == DataType::Float32) return names.scales;
    return site.prepend("Cast", {names.scales}, {{"to", static_cast<std::int64_t>(DataType::Float32)}});
  }

  /// Each reader has a node of its own, since ONNX Runtime joins only such a one with its product.
  std::string dequantized(Site& site, const PackedPlan& plan, const Shape& shape) {
    const Stored& names = stored(site, plan, shape);
    Site::Attributes attributes{{"axis", std::int64_t{plan.axis}}};
    if (plan.block > 0) attributes["block_size"] = std::int64_t{plan.block};
    return site.prepend("DequantizeLinear", {names.levels, float_scales(site, names)}, attributes);
  }

  void look_up(Site& site, const PackedPlan& plan, const Shape& shape) {
    const bool is_tied = !plan.tied_to.empty();
    const Stored& names =
        is_tied ? stored(site, *plans_.at(plan.tied_to), {shape[1], shape[0]}) : stored(site, plan, shape);
    const auto in_blocks = [&](const std::string& matrix, std::int64_t inner) {
      Shape blocks{shape[0], shape[1] / plan.block, inner};
      if (plan.bits == 4) blocks.push_back(1);
      return site.prepend("Reshape",
                          {is_tied ? site.prepend("Transpose", {matrix}) : matrix, site.list("blocks", blocks)});
    };
    PackedTable table{
        .levels = in_blocks(names.levels, plan.block * plan.bits / 8), .has_4_bits = plan.bits == 4, .width = shape[1]};
    table.scales = in_blocks(float_scales(site, names), 1);
    if (plan.bits == 4) table.zero_points = site.constant("middle", Tensor::from<float>({}, {8}));
    look_up_packed(site, table);
  }

  std::map<std::string, const PackedPlan*> plans_;
  std::map<std::string, Stored> stored_;
};

void drop_dead_constants_in_bodies(Graph& graph) {
  for (Node& node : graph.nodes) {
    edit_bodies(node, [](Graph& body) {
      drop_dead_constants_in_bodies(body);
      remove_dead_nodes(body);
    });
  }
}

/// "" if it suits.
std::string misfit_of(const Graph& graph, const GraphIndex& index, const PackedPlan& plan,
                      std::span<const PackedPlan> all) {
  const Tensor* weights = graph.constant(plan.name);
  if (!weights || weights->type() != DataType::Float32 || !are_usable_weights(*weights))
    return "the model has no such weights";
  Shape scales = weights->shape();
  if (plan.axis >= std::ssize(scales) || (plan.block > 0 ? scales.size() != 2 : plan.bits != 8 || plan.is_table))
    return "its bits, axis and block do not suit the weights";
  if (plan.block > 0 && (plan.block < 16 || !std::has_single_bit(static_cast<unsigned>(plan.block))))
    return "its block is not a power of two from 16";
  const auto only_looks_up = [&](int reader) {
    return graph.nodes[reader].is("Gather") && graph.nodes[reader].integer("axis", 0) == 0;
  };
  if (plan.is_table && (plan.axis != 1 || scales[1] % plan.block != 0)) return "a table's rows must be whole blocks";
  if (plan.is_table && (plan.bits == 4 || !plan.tied_to.empty()) &&
      !std::ranges::all_of(index.consumers(plan.name), only_looks_up))
    return "a table that a layer reads too has 8 bits, and levels of its own";
  if (!plan.tied_to.empty()) {
    const auto other = std::ranges::find(all, plan.tied_to, &PackedPlan::name);
    const Tensor* transposed = graph.constant(plan.tied_to);
    const bool fits = plan.is_table && plan.bits == 8 && other != all.end() && other->bits == 8 && other->axis == 0 &&
                      other->block == plan.block && transposed && transposed->shape() == Shape{scales[1], scales[0]};
    return fits ? "" : "it and the weights that it is tied to must both have 8 bits, in the same blocks";
  }
  if (plan.levels.size() == 0) return "";
  if (plan.block > 0) scales[plan.axis] = ceil_div(scales[plan.axis], plan.block);
  const bool fits = plan.levels.type() == DataType::UInt8 &&
                    plan.levels.size() == ceil_div(weights->size() * plan.bits, 8) && is_float(plan.scales.type()) &&
                    plan.block > 0 && plan.scales.shape() == scales;
  return fits ? "" : "its learned levels are for other bits or blocks. Remove \"levels\" and \"scales\" from it";
}

}  // namespace

void check_packed(const Graph& graph, std::span<const PackedPlan> plans) {
  const GraphIndex index(graph);
  for (const PackedPlan& plan : plans) {
    if (const std::string misfit = misfit_of(graph, index, plan, plans); !misfit.empty())
      fail_plan_entry(plan.name, misfit);
  }
}

void write_packed(Model& model, std::span<const PackedPlan> plans) {
  if (plans.empty()) return;
  if (std::ranges::any_of(plans, [](const PackedPlan& plan) { return plan.block > 0; }))
    upgrade_opset(model, kOpsetOfBlocks);
  PackedWriter writer(plans);
  rewrite_nodes(model, [&](Site& site) { writer.visit(site); });
  drop_dead_constants_in_bodies(model.graph);
}

}  // namespace octile
