#include "support.h"

#include <algorithm>
#include <set>

#include "core/text.h"
#include "engine/ort/ort_session.h"
#include "graph/onnx_io.h"
#include "graph/widening.h"
#include "quant/model/preparation.h"
#include "quant/plan/qdq_writer.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"

namespace octile::testing {

Attributes padded(std::int64_t groups) { return {{"pads", Ints{1, 1, 1, 1}}, {"group", groups}}; }

Model residual_network() {
  ModelBuilder b;
  std::string x = b.add("Relu", {b.conv(b.input("x", {-1, 3, 8, 8}), {16, 3, 3, 3}, padded())});
  x = b.add("MaxPool", {x}, {{"kernel_shape", Ints{2, 2}}, {"strides", Ints{2, 2}}});
  for (const std::int64_t width : {16, 32}) {
    const std::string main = b.conv(b.add("Relu", {b.conv(x, {width, 16, 3, 3}, padded())}), {width, width, 1, 1});
    x = b.add("Relu", {b.add("Add", {main, width == 16 ? x : b.conv(x, {width, 16, 1, 1})})});
  }
  x = b.add("Flatten", {b.add("GlobalAveragePool", {x})});
  x = b.add("Gemm", {x, b.random_constant({10, 32}), b.random_constant({10})}, {{"transB", std::int64_t{1}}});
  Model model = b.finish({b.add("Softmax", {x})});
  model.graph.outputs[0].has_rank = true;
  model.graph.outputs[0].shape = {-1, 10};
  return model;
}

std::vector<TensorMap> samples_for(const Model& model, float size, int count) {
  const TensorSpec& input = model.graph.inputs.at(0);
  Shape shape = input.shape;
  std::ranges::replace(shape, -1, 2);
  std::vector<TensorMap> samples(count);
  for (int i = 0; i < count; ++i) samples[i][input.name] = random_tensor(input.type, shape, i + 1, -size, size);
  return samples;
}

Statistics observe(Model model, const std::vector<TensorMap>& samples) {
  infer_shapes(model);
  std::set<std::string> watched;
  std::vector<Target> targets = all_targets();
  targets.push_back(find_target("ort:qlinear"));
  for (const Target& target : targets) {
    for (const std::string& tensor : quantized_tensors(model.graph, place(model.graph, target))) watched.insert(tensor);
  }
  const OrtSession session(with_outputs(model, {watched.begin(), watched.end()}), {.threads = 1, .optimize = false});
  Statistics statistics;
  for (const TensorMap& sample : samples) {
    for (const auto& [name, values] : session.run(sample)) add_to_histogram(statistics.tensors[name], values, -1);
  }
  return statistics;
}

Model quantize_for(const Target& target, Model model, float input_size, Choices choices) {
  widen_to_float32(model.graph);
  infer_shapes(model);
  const Statistics statistics = observe(model, samples_for(model, input_size));
  choices.calibrator.kind = Calibrator::Kind::MinMax;
  Model quantized = apply_plan(model, make_plan(model.graph, target, statistics, choices), target.weights);
  if (target.finish) target.finish(quantized, statistics);
  infer_shapes(quantized);
  return quantized;
}

std::string advice_for(const Target& target, Model model, const std::string& output, float input_size) {
  infer_shapes(model);
  const Statistics statistics = observe(model, samples_for(model, input_size));
  const TargetFiles advice = target.write({model, quantize_for(target, model, input_size), {}, statistics, output});
  std::vector<std::string> lines = advice.next_steps;
  lines.insert(lines.end(), advice.notes.begin(), advice.notes.end());
  for (const std::string& warning : advice.warnings) lines.push_back("warning: " + warning);
  return joined(lines, "\n");
}

double sqnr_between(const Model& reference, const Model& actual, float input_size) {
  const TensorMap sample = samples_for(reference, input_size, 1)[0];
  const auto run = [&](const Model& model) {
    return run_in_stock_runtime(serialize_model(model), sample).at(reference.graph.outputs[0].name);
  };
  return sqnr_between(run(reference), run(actual));
}

std::vector<Node> nodes_of(const Model& model, const std::string& op) {
  std::vector<Node> nodes;
  std::ranges::copy_if(model.graph.nodes, std::back_inserter(nodes), [&](const Node& node) { return node.op == op; });
  return nodes;
}

std::string source_of(const Model& model, const Node& node, int input) {
  const int producer = GraphIndex(model.graph).producer(node.inputs.at(input));
  return producer < 0 ? "" : model.graph.nodes[producer].op;
}

DataType type_of(const Model& model, const std::string& tensor) { return model.graph.spec(tensor)->type; }

}  // namespace octile::testing
