// Raises a model's opset. Most new versions of an operator only allow more; the table below lists those that change
// its form or meaning. ONNX's own converter is not used because it copies every weight, drops names and metadata, and
// changes what some operators compute.

#include <algorithm>
#include <array>
#include <limits>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/onnx_io.h"
#include "graph/operators.h"
#include "graph/rewriting.h"

namespace octile {
namespace {

using Ints = std::vector<std::int64_t>;

void list_to_input(Site& site, const std::string& key, std::size_t index) {
  Node& node = site.node;
  if (node.attributes.contains(key)) set_input(node, index, site.list(key, node.integers(key)));
  node.attributes.erase(key);
}

void number_to_input(Site& site, const std::string& key, std::size_t index) {
  Node& node = site.node;
  if (!node.attributes.contains(key)) return;
  set_input(node, index, site.like_input(key, Tensor::from<float>({}, {node.attribute(key, 0.0F)})));
  node.attributes.erase(key);
}

[[noreturn]] void refuse(const Site& site) {
  fail_input("Cannot upgrade the model '{}': node '{}' ({}) has an obsolete form of opset {}. Export it with opset {}.",
             site.model.source, site.node.name, site.node.op, site.model.opsets.at(""), kMinimumOpset);
}

/// For the experimental operators, which have no definition that validation could hold them to.
void require_operands(const Site& site, std::size_t inputs) {
  if (site.node.outputs.size() != 1) refuse(site);
  for (std::size_t i = 0; i < inputs; ++i) {
    if (!site.node.has_input(i)) refuse(site);
  }
}

void axes_to_input(Site& site) { list_to_input(site, "axes", 1); }

void batch_norm_9(Site& site) {
  const TensorSpec* scale = site.known.spec(site.node.inputs[1]);
  if (site.node.integer("spatial", 1) == 0 && (!scale || scale->shape.size() != 1)) refuse(site);
  site.node.attributes.erase("spatial");
}

/// The old operator has a batch axis in front of every input and output, so it is the new one inside a Scan of those.
void scan_9(Site& site) {
  Node& node = site.node;
  if (node.has_input(0)) refuse(site);  // Sequence lengths.
  node.inputs.erase(node.inputs.begin());
  Node inner = site.helper("Scan", {});
  inner.outputs.clear();
  inner.attributes = std::exchange(node.attributes, {});
  if (auto directions = inner.attributes.extract("directions"))
    inner.attributes["scan_input_directions"] = directions.mapped();
  auto sample = std::make_shared<Graph>();
  const auto declare = [&](const std::string& batch, std::vector<TensorSpec>& specs) {
    const TensorSpec* whole = site.known.spec(batch);
    specs.push_back({.name = site.names.take(batch + "_sample"), .type = whole ? whole->type : DataType::Unknown});
    return specs.back().name;
  };
  for (const std::string& input : node.inputs) inner.inputs.push_back(declare(input, sample->inputs));
  for (const std::string& output : node.outputs) inner.outputs.push_back(declare(output, sample->outputs));
  sample->nodes.push_back(std::move(inner));
  node.attributes = {{"body", std::move(sample)}, {"num_scan_inputs", std::ssize(node.inputs)}};
}

void upsample_9(Site& site) {
  const auto scales = site.node.attribute<std::vector<float>>("scales", {});
  set_input(site.node, 1, site.constant("scales", Tensor::from({std::ssize(scales)}, scales)));
  site.node.attributes.erase("scales");
}

void upsample_10(Site& site) {
  site.node.op = "Resize";
  if (site.node.attribute<std::string>("mode", "") == "bilinear") site.node.attributes["mode"] = "linear";
}

void slice_10(Site& site) {
  list_to_input(site, "starts", 1);
  list_to_input(site, "ends", 2);
  list_to_input(site, "axes", 3);
}

void dynamic_slice_10(Site& site) {
  require_operands(site, 3);
  site.node.op = "Slice";
}

void top_k_10(Site& site) {
  set_input(site.node, 1, site.constant("k", integer_list({site.node.integer("k", 1)})));
  site.node.attributes.erase("k");
}

/// scale * x + bias, which early exporters wrote as one experimental operator.
void scale_and_shift(Site& site, float scale, const Tensor& bias) {
  require_operands(site, 1);
  Node& node = site.node;
  const std::string scaled =
      site.prepend("Mul", {node.inputs.at(0), site.like_input("scale", Tensor::from<float>({}, {scale}))});
  node.inputs = {scaled, site.like_input("bias", bias)};
  node.op = "Add";
  node.attributes.clear();
}

void image_scaler_10(Site& site) {
  const auto bias = site.node.attribute<std::vector<float>>("bias", {0.0F});
  scale_and_shift(site, site.node.attribute("scale", 1.0F), Tensor::from({std::ssize(bias), 1, 1}, bias));
}

void affine_10(Site& site) {
  scale_and_shift(site, site.node.attribute("alpha", 1.0F),
                  Tensor::from<float>({}, {site.node.attribute("beta", 0.0F)}));
}

void clip_11(Site& site) {
  number_to_input(site, "min", 1);
  number_to_input(site, "max", 2);
}

void pad_11(Site& site) {
  list_to_input(site, "pads", 1);
  number_to_input(site, "value", 2);
}

/// The old operator maps coordinates without the half-pixel shift. Its nearest mode rounds down where it enlarges and
/// up where it shrinks, so one that does both becomes two.
void resize_11(Site& site) {
  Node& node = site.node;
  node.inputs = {node.inputs[0], site.constant("roi", Tensor(DataType::Float32, {0})), node.inputs[1]};
  node.attributes["coordinate_transformation_mode"] = "asymmetric";
  if (node.attribute<std::string>("mode", "nearest") != "nearest") return;
  const Tensor* scales = site.known.constant(node.inputs[2]);
  std::vector<float> shrink = scales ? to_floats(*scales) : std::vector<float>{};
  std::vector<float> enlarge = shrink;
  const bool shrinks = std::ranges::any_of(shrink, [](float scale) { return scale < 1; });
  node.attributes["nearest_mode"] = shrinks ? "ceil" : "floor";
  if (!shrinks || std::ranges::max(enlarge) <= 1) return;
  for (float& scale : shrink) scale = std::min(scale, 1.0F);
  for (float& scale : enlarge) scale = std::max(scale, 1.0F);
  Node first = site.helper("Resize", node.inputs);
  first.attributes = node.attributes;
  first.inputs[2] = site.constant("shrink", Tensor::from(scales->shape(), shrink));
  node.inputs[0] = first.outputs[0];
  node.inputs[2] = site.constant("enlarge", Tensor::from(scales->shape(), enlarge));
  node.attributes["nearest_mode"] = "floor";
  site.before.push_back(std::move(first));
}

/// Unused inputs, which had to be empty tensors, are now omitted.
void resize_13(Site& site) {
  for (std::size_t i = 1; i < site.node.inputs.size(); ++i) {
    const Tensor* value = site.known.constant(site.node.inputs[i]);
    if (value && value->size() == 0) site.node.inputs[i].clear();
  }
}

/// The old operator works on all axes from `axis` on, as one.
void softmax_13(Site& site) {
  Node& node = site.node;
  const std::int64_t axis = node.integer("axis", 1);
  node.attributes["axis"] = axis;
  if (axis == -1) return;
  if (const TensorSpec* input = site.known.spec(node.inputs[0]); input && input->has_rank) {
    const std::int64_t rank = std::ssize(input->shape);
    const std::int64_t next = (axis < 0 ? axis + rank : std::min(axis, rank)) + 1;
    const auto is_one = [](std::int64_t length) { return length == 1; };
    if (next > 0 && next <= rank && std::all_of(input->shape.begin() + next, input->shape.end(), is_one)) return;
  }
  const Node shape = site.helper("Shape", {node.inputs[0]});
  Node flatten = site.helper("Flatten", {node.inputs[0]});
  flatten.attributes["axis"] = axis;
  Node reshape = site.helper("Reshape", {"", shape.outputs[0]});
  std::swap(reshape.outputs, node.outputs);
  reshape.inputs[0] = node.outputs[0];
  node.inputs = flatten.outputs;
  node.attributes["axis"] = std::int64_t{-1};
  site.before = {shape, flatten};
  site.after = {reshape};
}

void batch_norm_14(Site& site) {
  if (site.node.outputs.size() > 1) refuse(site);
}

void split_18(Site& site) {
  if (!site.node.has_input(1)) site.node.attributes["num_outputs"] = std::ssize(site.node.outputs);
}

void grid_sample_20(Site& site) {
  const auto mode = site.node.attribute<std::string>("mode", "bilinear");
  site.node.attributes["mode"] = mode.starts_with("bi") ? mode.substr(2) : mode;
}

void dft_20(Site& site) {
  set_input(site.node, 2, site.constant("axis", Tensor::from<std::int64_t>({}, {site.node.integer("axis", 1)})));
  site.node.attributes.erase("axis");
}

constexpr std::array kUpgrades{
    OpsetRule{9, "BatchNormalization", batch_norm_9},
    OpsetRule{9, "Scan", scan_9},
    OpsetRule{9, "Upsample", upsample_9},
    OpsetRule{10, "Affine", affine_10},
    OpsetRule{10, "DynamicSlice", dynamic_slice_10},
    OpsetRule{10, "ImageScaler", image_scaler_10},
    OpsetRule{10, "Slice", slice_10},
    OpsetRule{10, "TopK", top_k_10},
    OpsetRule{10, "Upsample", upsample_10},
    OpsetRule{11, "Clip", clip_11},
    OpsetRule{11, "Pad", pad_11},
    OpsetRule{11, "Resize", resize_11},
    OpsetRule{11, "Scatter", [](Site& site) { site.node.op = "ScatterElements"; }},
    OpsetRule{12, "Dropout", [](Site& site) { site.node.attributes.erase("ratio"); }},
    OpsetRule{13, "Hardmax", softmax_13},
    OpsetRule{13, "LogSoftmax", softmax_13},
    OpsetRule{13, "ReduceSum", axes_to_input},
    OpsetRule{13, "Resize", resize_13},
    OpsetRule{13, "Softmax", softmax_13},
    OpsetRule{13, "Split", [](Site& site) { list_to_input(site, "split", 1); }},
    OpsetRule{13, "Squeeze", axes_to_input},
    OpsetRule{13, "Unsqueeze", axes_to_input},
    OpsetRule{14, "BatchNormalization", batch_norm_14},
    OpsetRule{16, "RoiAlign",
              [](Site& site) { site.node.attributes["coordinate_transformation_mode"] = "output_half_pixel"; }},
    OpsetRule{18, "ReduceL1", axes_to_input},
    OpsetRule{18, "ReduceL2", axes_to_input},
    OpsetRule{18, "ReduceLogSum", axes_to_input},
    OpsetRule{18, "ReduceLogSumExp", axes_to_input},
    OpsetRule{18, "ReduceMax", axes_to_input},
    OpsetRule{18, "ReduceMean", axes_to_input},
    OpsetRule{18, "ReduceMin", axes_to_input},
    OpsetRule{18, "ReduceProd", axes_to_input},
    OpsetRule{18, "ReduceSumSquare", axes_to_input},
    OpsetRule{18, "Split", split_18},
    OpsetRule{20, "DFT", dft_20},
    OpsetRule{20, "GridSample", grid_sample_20},
    OpsetRule{21, "GroupNormalization", [](Site& site) { refuse(site); }},
};

void upgrade_node(Site& site, std::int64_t from, std::int64_t to) {
  if (!site.node.domain.empty()) return;
  constexpr std::int64_t kOldestOpset = 7;
  if (from < kOldestOpset && operator_version(site.node.op, kOldestOpset) > from) refuse(site);
  apply_rules_between(kUpgrades, from, to, site);
}

}  // namespace

void upgrade_opset(Model& model, std::int64_t version) {
  if (model.opsets.emplace("", version).first->second >= version) return;
  rewrite_nodes(model, [&](Site& site) { upgrade_node(site, model.opsets.at(""), version); });
  model.opsets[""] = version;
  infer_shapes(model);
}

}  // namespace octile
