#include "targets/pools.h"

#include <algorithm>
#include <array>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/onnx_io.h"
#include "graph/rewriting.h"

namespace octile {
namespace {

using Integers = std::vector<std::int64_t>;

/// Empty unless the node reads FP32 images with a known number of channels.
Shape images_read(Site& site) {
  const TensorSpec* input = site.node.has_input(0) ? site.known.spec(site.node.inputs[0]) : nullptr;
  return input && input->type == DataType::Float32 && input->shape.size() == 4 && input->shape[1] > 0 ? input->shape
                                                                                                      : Shape{};
}

bool is_padded(const Node& pool) {
  return std::ranges::any_of(pool.integers("pads"), [](std::int64_t pad) { return pad != 0; }) ||
         pool.attribute<std::string>("auto_pad", "").starts_with("SAME");
}

bool averages_whole_images(Site& site, const Shape& images) {
  const Node& node = site.node;
  if (node.is("AveragePool"))
    return !is_padded(node) && node.integers("kernel_shape") == Integers{images[2], images[3]};
  if (!node.is("ReduceMean")) return node.is("GlobalAveragePool");
  const Tensor* given = node.has_input(1) ? site.known.constant(node.inputs[1]) : nullptr;
  Integers axes = given ? to_integers(*given) : node.integers("axes");
  for (std::int64_t& axis : axes) axis += axis < 0 ? 4 : 0;
  std::ranges::sort(axes);
  return axes == Integers{2, 3};
}

/// Whether each result is its window's sum, with zeros as padding, over one and the same number.
bool divides_alike(const Node& pool) {
  return pool.is("AveragePool") && pool.integer("ceil_mode", 0) == 0 &&
         (!is_padded(pool) || pool.integer("count_include_pad", 0) != 0);
}

}  // namespace

void make_pools_global(Model& model) {
  rewrite_nodes(model, [](Site& site) {
    const Shape images = site.node.is("AveragePool") ? images_read(site) : Shape{};
    if (images.empty() || !averages_whole_images(site, images)) return;
    site.node.op = "GlobalAveragePool";
    site.node.attributes.clear();
  });
  infer_shapes(model);
}

void make_pools_convolutions(Model& model, std::int64_t largest_side) {
  rewrite_nodes(model, [&](Site& site) {
    Node& node = site.node;
    const Shape images =
        is_one_of(node, {"AveragePool", "GlobalAveragePool", "ReduceMean"}) ? images_read(site) : Shape{};
    if (images.empty()) return;
    const bool is_whole = averages_whole_images(site, images);
    if (!is_whole && !divides_alike(node)) return;
    const Integers window = is_whole ? Integers{images[2], images[3]} : node.integers("kernel_shape");
    if (window.size() != 2 || window[0] != window[1] || window[0] < 1 || window[0] > largest_side) return;

    const bool drops_axes = node.is("ReduceMean") && node.integer("keepdims", 1) == 0;
    if (is_whole) node.attributes.clear();
    for (const char* key : {"ceil_mode", "count_include_pad"}) node.attributes.erase(key);
    node.op = "Conv";
    node.attributes["group"] = images[1];
    node.attributes["kernel_shape"] = window;
    Tensor weights(DataType::Float32, {images[1], 1, window[0], window[1]});
    std::ranges::fill(weights.values<float>(), 1.0F / static_cast<float>(window[0] * window[1]));
    node.inputs = {node.inputs[0], site.constant("weights", weights)};
    if (drops_axes) site.append("Flatten", {});
  });
  infer_shapes(model);
}

}  // namespace octile
