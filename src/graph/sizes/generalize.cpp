// Goes through the nodes that folding has met for the sample, and sorts their results: constants that hold for every
// shape, constants that vary with the sizes, and tensors that each run computes.

#include "graph/generalize.h"

#include <algorithm>
#include <cmath>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/model_limits.h"
#include "graph/passes/passes.h"
#include "graph/sizes/rules.h"

namespace octile {
namespace {

constexpr std::int64_t kMostElements = 64;

/// The magnitude below which a type holds every whole number; 0 if sizes are not computed in it.
std::int64_t exact_range(DataType type) {
  if (type == DataType::Int64) return std::int64_t{1} << 62;
  if (type == DataType::Int32 || type == DataType::Float64) return std::int64_t{1} << 31;
  return type == DataType::Float32 || type == DataType::Bool ? 1 << 24 : 0;
}

std::optional<Sizes> whole_numbers(const Tensor& value) {
  if (value.size() > kMostElements || exact_range(value.type()) == 0) return std::nullopt;
  const Shape numbers = to_integers(value);
  const auto is_exact = [&](double number, std::int64_t whole) {
    return number == static_cast<double>(whole) && std::abs(number) < static_cast<double>(exact_range(value.type()));
  };
  const Tensor reals = cast(value, DataType::Float64);
  if (is_float(value.type()) && !std::ranges::equal(reals.values<double>(), numbers, is_exact)) return std::nullopt;
  return sizes_of(numbers);
}

class Generalizer {
 public:
  Generalizer(const SampledModel& sampled, const InputSizes& inputs) : sample_(sampled.folded.graph) {
    const Model& model = sampled.folded;
    result_.preamble = {.opsets = model.opsets, .ir_version = model.ir_version, .source = model.source};
    result_.model = result_.preamble;
    result_.model.metadata = model.metadata;
    for (const TensorSpec& input : sample_.inputs) computed_.add(input.name);
    for (const auto& [input, shape] : inputs.shapes()) note_shape(input, shape);
    result_.sample = inputs.sample();
    vary_ = inputs.vary();
    for (const Node& node : sampled.nodes) visit(node);
  }

  GeneralModel finish() && {
    keep_views_of_constants();
    Graph& graph = result_.model.graph;
    graph.name = sample_.name;
    graph.other_types = sample_.other_types;
    graph.outputs = sample_.outputs;
    for (const auto& [name, value] : sample_.constants) {
      if (!computed_.contains(name) && !result_.varying.contains(name)) graph.constants[name] = value;
    }
    result_.preamble.graph.constants = graph.constants;
    for (const TensorSpec* spec : sample_.specs.values()) graph.specs[spec->name] = opened(*spec);
    for (const TensorSpec& input : sample_.inputs) graph.inputs.push_back(opened(input));
    for (const auto& [name, constant] : result_.varying) graph.inputs.push_back(*graph.spec(name));
    tidy_specialized(graph);
    return std::move(result_);
  }

 private:
  [[nodiscard]] TensorSpec opened(TensorSpec spec) const {
    if (unknown_.contains(spec.name)) return {.name = spec.name, .type = spec.type};
    const Sizes* shape = result_.shapes.find(spec.name);
    for (std::size_t axis = 0; shape && axis < spec.shape.size(); ++axis) {
      if (!(*shape)[axis].is_fixed()) spec.shape[axis] = -1;
    }
    return spec;
  }

  [[nodiscard]] bool has_sizes(const std::string& tensor) const {
    const TensorSpec* spec = sample_.spec(tensor);
    return tensor.empty() || (spec && is_static(*spec) && !unknown_.contains(tensor));
  }

  [[nodiscard]] bool varies(const std::string& tensor) const {
    return result_.shapes.find(tensor) || result_.varying.contains(tensor);
  }

  [[nodiscard]] const Tensor* fixed_constant(const std::string& tensor) const {
    return computed_.contains(tensor) || result_.varying.contains(tensor) ? nullptr : sample_.constant(tensor);
  }

  void note_shape(const std::string& tensor, const Sizes& shape) {
    if (is_fixed(shape)) return;
    for (const Size& length : shape) {
      if (!length.is_fixed() && length < 1) throw MustBeEqual{length, 0};
    }
    if (element_count(shape) > kMaxTensorElements) throw MustBeFixed{};
    result_.shapes[tensor] = shape;
  }

  [[nodiscard]] SizedNode sized(const Node& node) const {
    SizedNode sized{node};
    for (const std::string& tensor : node.inputs) {
      SizedInput& input = sized.inputs.emplace_back();
      if (tensor.empty()) continue;
      const Sizes* shape = result_.shapes.find(tensor);
      input.spec = sample_.spec(tensor);
      input.shape = shape ? *shape : sizes_of(input.spec->shape);
      input.constant = fixed_constant(tensor);
      if (input.constant) input.elements = whole_numbers(*input.constant);
      if (const auto found = result_.varying.find(tensor); found != result_.varying.end())
        input.elements = found->second.elements;
    }
    for (const std::string& tensor : node.outputs)
      sized.sampled_outputs.push_back(tensor.empty() ? Shape() : sample_.spec(tensor)->shape);
    return sized;
  }

  void compute_in_each_run(const Node& node) {
    result_.model.graph.nodes.push_back(node);
    for (const std::string& output : node.outputs) computed_.add(output);
  }

  void visit(const Node& node) {
    if (node.outputs.empty()) {
      if (!fixed_constant(node.inputs[0])) throw MustBeFixed{};  // The condition of a branch that was inlined.
      return;
    }
    const std::vector<std::string> reads = tensors_read(node);
    const bool folded = std::ranges::all_of(
        node.outputs, [&](const std::string& output) { return output.empty() || sample_.constant(output); });
    const auto is_sized = [&](const std::string& tensor) { return has_sizes(tensor); };
    if (vary_ && !(std::ranges::all_of(reads, is_sized) && std::ranges::all_of(node.outputs, is_sized))) {
      // However many elements are replaced, the shape stays.
      if (is_one_of(node, {"ScatterElements", "ScatterND"}) && has_sizes(node.inputs[0]) &&
          has_sizes(node.outputs[0])) {
        if (const Sizes* shape = result_.shapes.find(node.inputs[0])) note_shape(node.outputs[0], Sizes(*shape));
      } else {
        for (const std::string& output : node.outputs) unknown_.add(output);
      }
      return compute_in_each_run(node);
    }
    const bool depends_on_sizes = std::ranges::any_of(reads, [&](const std::string& read) { return varies(read); });
    const bool reads_data = vary_ && !is_one_of(node, {"Shape", "Size"}) &&
                            std::ranges::any_of(reads, [&](const auto& read) { return computed_.contains(read); });
    if (!depends_on_sizes) return folded && !reads_data ? void() : compute_in_each_run(node);
    if (has_body(node)) throw MustBeFixed{};

    const SizedNode known = sized(node);
    const std::vector<Sizes> shapes = output_sizes(known, result_.model.opsets);
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      if (sample_shape(shapes[i]) != known.sampled_outputs[i]) throw MustBeFixed{};
      note_shape(node.outputs[i], shapes[i]);
    }
    // Rows of an embedding are cheaper to look up on the device than to send there.
    const bool embeds = node.is("Gather") && known.inputs[0].constant && known.inputs[0].shape.size() > 1 &&
                        (is_float(known.inputs[0].spec->type) || is_8bit(known.inputs[0].spec->type));
    folded && !reads_data && !embeds ? define_varying(known) : compute_in_each_run(node);
  }

  void define_varying(const SizedNode& known) {
    const Node& node = known.node;
    const std::optional<Sizes> sampled = node.outputs.size() == 1 && !result_.shapes.find(node.outputs[0])
                                             ? whole_numbers(*sample_.constant(node.outputs[0]))
                                             : std::nullopt;
    const std::optional<Sizes> elements = sampled ? output_elements(known) : std::nullopt;
    if (elements && sample_shape(*elements) == sample_shape(*sampled)) {
      const Tensor& value = *sample_.constant(node.outputs[0]);
      const auto is_exact = [range = exact_range(value.type())](const Size& element) {
        return element.is_fixed() || (element < range && element > -range);
      };
      if (!std::ranges::all_of(*elements, is_exact)) throw MustBeFixed{*elements};
      if (!is_fixed(*elements)) result_.varying[node.outputs[0]] = {value, elements};
      return;
    }
    if (is_one_of(node, {"Shape", "Size"})) throw MustBeFixed{};
    result_.preamble.graph.nodes.push_back(node);
    for (const std::string& output : node.outputs) {
      if (!output.empty()) result_.varying[output] = {*sample_.constant(output)};
    }
  }

  /// A part of a constant, or a repetition of it, costs a run nothing.
  void keep_views_of_constants() {
    const GraphIndex index(result_.preamble.graph);
    std::vector<Node> views;
    for (const Node& node : result_.preamble.graph.nodes) {
      const Tensor* source = is_one_of(node, {"Expand", "Slice"}) ? fixed_constant(node.inputs[0]) : nullptr;
      if (!source || !is_float(source->type()) || source->size() == 1 || !index.consumers(node.outputs[0]).empty())
        continue;
      views.push_back(node);
      computed_.add(node.outputs[0]);
      result_.varying.erase(node.outputs[0]);
    }
    std::vector<Node>& nodes = result_.model.graph.nodes;
    nodes.insert(nodes.begin(), views.begin(), views.end());
  }

  const Graph& sample_;
  bool vary_ = false;
  NameTable computed_;
  NameTable unknown_;  ///< Their sizes depend on the data.
  GeneralModel result_;
};

}  // namespace

bool GeneralModel::has_late_shape(const std::string& tensor) const {
  const TensorSpec* spec = model.graph.spec(tensor);
  return spec && !is_static(*spec) && !shapes.find(tensor);
}

GeneralModel generalize(const SampledModel& sampled, InputSizes& inputs) {
  for (;;) {
    try {
      return Generalizer(sampled, inputs).finish();
    } catch (const MustBeEqual& demand) {
      inputs.equate(demand.a, demand.b);
    } catch (const MustBeFixed& demand) {
      inputs.fix(demand);
    }
  }
}

}  // namespace octile
