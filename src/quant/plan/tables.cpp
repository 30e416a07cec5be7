#include "quant/plan/tables.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "core/metrics.h"
#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/rewriting.h"
#include "quant/plan/learned.h"
#include "quant/plan/weights.h"

namespace octile {
namespace {

/// The table that `node` looks rows up in, or null.
const Tensor* table_of(const Graph& graph, const Node& node) {
  const Tensor* table = node.is("Gather") && node.integer("axis", 0) == 0 ? constant_input(graph, node, 0) : nullptr;
  return table && table->type() == DataType::Float32 && table->shape().size() == 2 ? table : nullptr;
}

/// value = (level - offset) * its row's scale * its column's gain.
struct StoredTable {
  std::string levels;
  float offset = 0;
  std::string scales;
  std::string gains;  ///< Empty if there are none.
};

/// The weights that `weights` dequantizes, if they are the table up to an error of `allowed`. Equalization may have
/// multiplied each of their columns by a factor, which the gains undo.
std::optional<StoredTable> tied_table(Site& site, const Tensor& table, const Node& weights, double allowed) {
  const Tensor* levels = constant_input(site.graph, weights, 0);
  const Tensor* scales = constant_input(site.graph, weights, 1);
  const Tensor* zero_points = constant_input(site.graph, weights, 2);
  const std::int64_t rows = table.shape()[0];
  const std::int64_t width = table.shape()[1];
  const bool transposed = weights.integer("axis", 1) == 1;
  if (!levels || !scales || !zero_points || scales->size() != rows ||
      levels->shape() != (transposed ? Shape{width, rows} : table.shape()))
    return std::nullopt;

  const float offset = cast(*zero_points, DataType::Float32).values<float>()[0];
  const Tensor real_levels = cast(*levels, DataType::Float32);
  const std::span<const float> steps = real_levels.values<float>();
  const std::span<const float> wanted = table.values<float>();
  const std::span<const float> row_scales = scales->values<float>();
  std::vector<float> gains(width, 1);
  double error = 0;
  for (std::int64_t column = 0; column < width && error <= allowed; ++column) {
    double own = 0;
    double common = 0;
    for (std::int64_t row = 0; row < rows; ++row) {
      const double stored = (steps[transposed ? column * rows + row : row * width + column] - offset) * row_scales[row];
      const double value = wanted[row * width + column];
      own += stored * stored;
      common += stored * value;
      error += value * value;
    }
    if (own == 0) continue;
    gains[column] = static_cast<float>(common / own);
    error -= common * common / own;
  }
  if (!(error <= allowed)) return std::nullopt;
  return StoredTable{transposed ? site.prepend("Transpose", {weights.inputs[0]}) : weights.inputs[0], offset,
                     site.prepend("Unsqueeze", {weights.inputs[1], site.list("axes", {1})}),
                     site.constant("gains", Tensor::from({width}, gains))};
}

StoredTable store(Site& site, const Tensor& table) {
  // A tied layer's rounding serves its own result, so it is somewhat further from the table than the nearest levels.
  constexpr double kTiedErrorRatio = 16;
  const WeightPlan plan = plan_weights(table, 0, {}, Target{}.smallest_scale);
  const Tensor levels = quantize_weights(table, plan);
  Similarity nearest;
  nearest.add(table, dequantize_weights(levels, plan));
  const double allowed = kTiedErrorRatio * nearest.noise;
  for (const Node& node : site.graph.nodes) {
    if (!node.is("DequantizeLinear")) continue;
    if (const std::optional<StoredTable> tied = tied_table(site, table, node, allowed)) return *tied;
  }
  return {.levels = site.constant("levels", levels),
          .scales = site.constant("scales", Tensor::from({table.shape()[0], 1}, plan.scales))};
}

}  // namespace

std::vector<Table> find_tables(const Graph& graph) {
  constexpr std::int64_t kLeastElements = 1 << 16;
  constexpr std::int64_t kLeastWidth = 16;
  const GraphIndex index(graph);
  std::vector<Table> tables;
  for (const auto& [name, constant] : graph.constants) {
    if (constant.size() < kLeastElements || constant.shape().back() < kLeastWidth || index.is_output(name)) continue;
    Table table{.name = name, .elements = constant.size()};
    bool has_other_readers = false;
    for (const int reader : index.consumers(name)) {
      const Node& node = graph.nodes[reader];
      if (table_of(graph, node) == &constant) {
        table.lookups.push_back(node.name);
      } else if (!is_one_of(node, {"Gemm", "MatMul"})) {
        has_other_readers = true;
      }
    }
    if (!table.lookups.empty() && !has_other_readers && are_usable_weights(constant))
      tables.push_back(std::move(table));
  }
  std::ranges::stable_sort(tables, std::greater{}, &Table::elements);
  return tables;
}

void quantize_tables(Model& model, const std::vector<std::string>& lookups) {
  if (lookups.empty()) return;
  std::set<std::string> left(lookups.begin(), lookups.end());
  std::map<std::string, StoredTable> stored;
  rewrite_nodes(model, [&](Site& site) {
    Node& node = site.node;
    const Tensor* table = table_of(model.graph, node);
    if (&site.graph != &model.graph || !table || !left.contains(node.name) || !are_usable_weights(*table)) return;
    left.erase(node.name);
    if (!stored.contains(node.inputs[0])) stored[node.inputs[0]] = store(site, *table);
    const StoredTable& rows = stored.at(node.inputs[0]);
    node.inputs[0] = rows.levels;
    site.append("Cast", {}, {{"to", static_cast<std::int64_t>(DataType::Float32)}});
    if (rows.offset != 0) site.append("Sub", {site.constant("offset", Tensor::from<float>({}, {rows.offset}))});
    site.append("Mul", {site.prepend("Gather", {rows.scales, node.inputs[1]})});
    if (!rows.gains.empty()) site.append("Mul", {rows.gains});
  });
  if (!left.empty()) fail_plan_entry(*left.begin(), "the model has no Gather of that name that reads a float table");
}

}  // namespace octile
