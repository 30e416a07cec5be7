#include "engine/ort/ort_session.h"

#include <algorithm>
#include <cstring>
#include <ranges>
#include <set>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "core/machine.h"
#include "core/tensors.h"
#include "engine/ort/containers.h"
#include "engine/ort/preparation.h"
#include "engine/ort/rewrites.h"
#include "engine/ort/runtime.h"
#include "graph/edit.h"
#include "graph/onnx_io.h"
#include "graph/operators.h"
#include "graph/portable.h"
#include "graph/simplify.h"
#include "graph/widening.h"

namespace octile {
namespace {

/// ONNX Runtime's message without the C++ source locations and signatures that it embeds.
std::string readable(std::string message) {
  for (std::size_t file = 0; (file = message.find("/onnxruntime/")) != std::string::npos;) {
    const std::size_t start = message.find_last_of(" \n", file) + 1;
    std::size_t end = std::min(message.find(' ', file), message.size());
    if (const std::size_t close = message.find(") ", end); close != std::string::npos) end = close + 2;
    message.erase(start, end - start);
  }
  for (const auto& [wordy, plain] : {std::pair{"Non-zero status code returned while running ", "the "},
                                     std::pair{" node. Name:", " node "}, std::pair{" Status Message:", " failed:"}}) {
    for (std::size_t at = 0; (at = message.find(wordy)) != std::string::npos;)
      message.replace(at, std::strlen(wordy), plain);
  }
  std::ranges::replace(message, '\n', ' ');
  message.erase(message.find_last_not_of(" .") + 1);
  return message;
}

[[noreturn]] void fail_runtime(const std::string& source, const Ort::Exception& failure, std::string_view remedy) {
  const std::string message = readable(failure.what());
  if (message.find("bad_alloc") != std::string::npos || message.find("Failed to allocate") != std::string::npos) {
    fail_machine("Cannot run '{}': out of memory ({}). Use a smaller batch.", source, message);
  }
  fail_input("Cannot run '{}' in ONNX Runtime: {}. {}", source, message, remedy);
}

/// ONNX numbers FLOAT8E8M0, UINT2 and INT2 from 24, and ONNX Runtime's interface puts the first of them last.
int renumbered(int type, int shift) { return type >= 24 && type <= 26 ? 24 + (type - 24 + shift) % 3 : type; }

/// Borrows the elements, unless they are strings.
Ort::Value to_value(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  const auto type = static_cast<ONNXTensorElementDataType>(renumbered(static_cast<int>(tensor.type()), 2));
  if (tensor.type() != DataType::String) {
    static const Ort::MemoryInfo kHost = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    return Ort::Value::CreateTensor(kHost, const_cast<void*>(tensor.data()), tensor.byte_size(), shape.data(),
                                    shape.size(), type);
  }
  Ort::Value value = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(), type);
  const auto* text = static_cast<const std::string*>(tensor.data());
  for (std::int64_t i = 0; i < tensor.size(); ++i) value.FillStringTensorElement(text[i].c_str(), i);
  return value;
}

/// Keeps `value` alive in place of copying it, unless it holds strings.
Tensor to_tensor(Ort::Value value) {
  const Ort::TensorTypeAndShapeInfo info = value.GetTensorTypeAndShapeInfo();
  const auto type = static_cast<DataType>(renumbered(info.GetElementType(), 1));
  if (type != DataType::String && info.GetElementCount() > 0) {
    const auto owner = std::make_shared<Ort::Value>(std::move(value));
    return {type, info.GetShape(), std::shared_ptr<void>(owner, owner->GetTensorMutableRawData())};
  }
  Tensor tensor(type, info.GetShape());
  for (std::int64_t i = 0; i < tensor.size(); ++i) {
    static_cast<std::string*>(tensor.data())[i] = value.GetStringTensorElement(i);
  }
  return tensor;
}

/// ONNX Runtime's interface cannot make one, but its operator can.
Ort::Value empty_sequence(ONNXTensorElementDataType type) {
  Model maker{.opsets = {{"", kMinimumOpset}}};
  maker.graph.nodes = {
      {.name = "make", .op = "SequenceEmpty", .outputs = {"y"}, .attributes = {{"dtype", std::int64_t{type}}}}};
  maker.graph.outputs = {{.name = "y"}};
  lower_opset(maker);
  const std::string bytes = serialize_model(maker);
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  const char* const name = "y";
  Ort::Session session(*open_runtime(), bytes.data(), bytes.size(), options);
  return std::move(session.Run(Ort::RunOptions{nullptr}, nullptr, nullptr, 0, &name, 1)[0]);
}

/// The value of the session's input `name`, which is a sequence or an optional; null for an empty optional.
Ort::Value container_value(const Ort::Session& session, const std::string& name, const TensorMap& feed) {
  std::vector<Ort::Value> elements;
  for (const std::string& entry : entries_of(feed, name)) elements.push_back(to_value(feed.at(entry)));
  if (!elements.empty()) return Ort::Value::CreateSequence(elements);
  const std::vector<std::string> names = session.GetInputNames();
  const Ort::TypeInfo type = session.GetInputTypeInfo(std::ranges::find(names, name) - names.begin());
  if (type.GetONNXType() != ONNX_TYPE_SEQUENCE) return Ort::Value(nullptr);
  return empty_sequence(
      type.GetSequenceTypeInfo().GetSequenceElementType().GetTensorTypeAndShapeInfo().GetElementType());
}

/// Returns false if `value` is neither an empty optional nor a sequence of tensors.
bool add_container(const Ort::Value& value, const std::string& name, TensorMap& outputs) {
  if (!value.HasValue()) return true;
  if (value.GetTypeInfo().GetONNXType() != ONNX_TYPE_SEQUENCE) return false;
  for (std::size_t i = 0; i < value.GetCount(); ++i) {
    Ort::Value element = value.GetValue(static_cast<int>(i), Ort::AllocatorWithDefaultOptions());
    if (!element.IsTensor()) return false;
    outputs[element_name(name, i)] = to_tensor(std::move(element));
  }
  return true;
}

Ort::SessionOptions session_options(const Graph& graph, const OrtOptions& options) {
  open_runtime();
  Ort::SessionOptions session;
  session.SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);
  session.SetIntraOpNumThreads(resolve_threads(options.threads));
  // Threads may spin between the nodes of a run, but afterwards the engine's own threads need the cores.
  session.AddConfigEntry("session.force_spinning_stop", "1");
  if (!options.stock) {
    session.SetGraphOptimizationLevel(options.optimize ? ORT_ENABLE_ALL : ORT_DISABLE_ALL);
    session.AddConfigEntry("session.disable_quant_qdq", "1");
    session.AddConfigEntry("session.disable_double_qdq_remover", "1");
    session.AddConfigEntry("optimization.disable_specified_optimizers", distrusted_rewrites(graph).c_str());
  }
  // An output would keep the whole arena alive, which only pays for a session that runs often.
  if (!options.optimize || !options.arena) {
    session.DisableCpuMemArena();
    session.AddConfigEntry("session.use_env_allocators", "1");
  }
  for (const std::filesystem::path& library : options.operator_libraries) {
    try {
      session.RegisterCustomOpsLibrary(std::filesystem::absolute(library).c_str());
    } catch (const Ort::Exception& failure) {
      fail_input("Cannot load the operator library '{}': {}. Give a shared library that exports RegisterCustomOps.",
                 library.string(), readable(failure.what()));
    }
  }
  return session;
}

bool says_unknown_operator(const Ort::Exception& failure) {
  const std::string_view message = failure.what();
  return message.find("is not a registered function/op") != std::string_view::npos ||
         message.find("No Op registered for") != std::string_view::npos;
}

/// ONNX Runtime cannot list its operators, but says so when a model of one node has an unknown one.
bool is_unknown(const Node& node, const Model& model, const Ort::SessionOptions& options) {
  if (node.domain.empty() && operator_version(node.op, model.opsets.at("")) > 0) return false;
  // ONNX Runtime declares TensorRT's plug-ins, but cannot run them.
  if (node.domain.empty() && node.op.ends_with("_TRT")) return true;
  Model probe{.opsets = model.opsets};
  probe.graph.nodes = {{.name = "probe", .op = node.op, .domain = node.domain, .inputs = {"x"}, .outputs = {"y"}}};
  probe.graph.inputs = {{.name = "x", .type = DataType::Float32}};
  probe.graph.outputs = {{.name = "y"}};
  lower_opset(probe);
  const std::string bytes = serialize_model(probe);
  try {
    const Ort::Session session(*open_runtime(), bytes.data(), bytes.size(), options);
  } catch (const Ort::Exception& failure) {
    return says_unknown_operator(failure);
  }
  return false;
}

std::string qualified_op(const Node& node) { return node.domain.empty() ? node.op : node.domain + "::" + node.op; }

/// The nodes of each unknown operator.
std::map<std::string, std::vector<std::string>> find_unknown(const Model& model, const Ort::SessionOptions& options) {
  std::map<std::string, std::vector<std::string>> nodes;
  std::set<std::string> seen;
  for_each_node(model.graph, [&](const Node& node) {
    const std::string op = qualified_op(node);
    if (seen.insert(op).second ? is_unknown(node, model, options) : nodes.contains(op)) nodes[op].push_back(node.name);
  });
  return nodes;
}

/// ONNX Runtime stops at the first unknown operator; the user wants to hear of them all.
void reject_unknown_operators(const Model& model, const Ort::SessionOptions& options) {
  std::string list;
  for (const auto& [op, nodes] : find_unknown(model, options)) {
    list += formatted("{}{} (node '{}'{})", list.empty() ? "" : ", ", op, nodes[0],
                      nodes.size() > 1 ? formatted(" and {} more", nodes.size() - 1) : "");
  }
  if (list.empty()) return;
  fail_input(
      "Cannot run '{}': it has operators that are not defined: {}. Give their ONNX Runtime library with "
      "--operator-library, or cut the model before them with --outputs.",
      model.source, list);
}

}  // namespace

struct OrtSession::State {
  std::string source;
  std::vector<std::string> inputs;
  std::set<std::string> container_inputs;
  bool gives_containers = false;
  std::vector<std::string> computed;   ///< The outputs that nodes write.
  std::vector<std::string> forwarded;  ///< The outputs that are inputs.
  TensorMap constant_outputs;
  TensorMap fed_constants;
  TensorMap weights;  ///< The other large constants. Some releases of ONNX Runtime keep pointers to them.
  Ort::SessionOptions options{nullptr};
  Ort::Session session{nullptr};

  std::vector<std::unique_ptr<State>> parts;  ///< Of a large model, in place of `session`.
  std::vector<std::string> spent;             ///< Of a part: the inputs that nothing needs after it.
  bool is_part = false;

  /// Leaves in `graph` the outputs that need computing, without their shapes, which exporters often get wrong.
  void sort_outputs(Graph& graph) {
    const std::set<std::string> fed(inputs.begin(), inputs.end());
    std::set<std::string> seen;
    for (const TensorSpec& output : std::exchange(graph.outputs, {})) {
      if (const Tensor* value = graph.constant(output.name)) {
        constant_outputs[output.name] = *value;
      } else if (fed.contains(output.name)) {
        forwarded.push_back(output.name);
      } else if (seen.insert(output.name).second) {
        computed.push_back(output.name);
        graph.outputs.push_back({.name = output.name, .type = output.type});
      }
    }
  }

  void open(const Model& model, const OrtOptions& wanted) {
    options = session_options(model.graph, wanted);
    if (is_part) options.DisableCpuMemArena();  // Each part would keep one.
    weights.clear();
    const std::string bytes = serialize_without_weights(model, weights);
    std::vector<std::string> names;
    std::vector<Ort::Value> values;
    for (const auto& [name, value] : weights) {
      names.push_back(name);
      values.push_back(to_value(value));
    }
    if (!names.empty()) options.AddExternalInitializers(names, values);
    session = Ort::Session(*open_runtime(), bytes.data(), bytes.size(), options);
  }

  bool try_to_open(const Model& model, const OrtOptions& wanted) {
    try {
      open(model, wanted);
    } catch (const Ort::Exception&) {
      return false;
    }
    return true;
  }

  /// Most of ONNX Runtime's kernels lack bfloat16.
  bool open_widened(Model model, const OrtOptions& wanted) {
    return widen_to_float32(model.graph) && try_to_open(model, wanted);
  }

  /// ONNX Runtime's checks and rewrites at load time are stricter than its kernels, and reach into branches that never
  /// run. They find nothing to object to if they know no shapes and no values.
  bool open_blindly(Model model, OrtOptions wanted) {
    TensorMap constants = hide_shapes_and_constants(model.graph);
    wanted.optimize = false;
    if (!try_to_open(model, wanted)) return false;
    fed_constants.merge(constants);
    return true;
  }

  std::vector<Ort::Value> compute(const TensorMap& feed) {
    std::vector<const char*> input_names;
    std::vector<Ort::Value> values;
    for (const std::string& name : inputs) {
      Ort::Value value = feed.contains(name) ? to_value(feed.at(name)) : container_value(session, name, feed);
      if (!value) continue;
      input_names.push_back(name.c_str());
      values.push_back(std::move(value));
    }
    for (const auto& [name, value] : fed_constants) {
      input_names.push_back(name.c_str());
      values.push_back(to_value(value));
    }
    std::vector<const char*> output_names;
    output_names.reserve(computed.size());
    for (const std::string& name : computed) output_names.push_back(name.c_str());
    return session.Run(Ort::RunOptions{nullptr}, input_names.data(), values.data(), values.size(), output_names.data(),
                       output_names.size());
  }

  void load(const Model& model, const OrtOptions& wanted);
  bool load_in_parts(const Model& model, const OrtOptions& wanted);
  TensorMap run(const TensorMap& feed);
  TensorMap run_parts(const TensorMap& feed);
};

void OrtSession::State::load(const Model& model, const OrtOptions& wanted) {
  source = model.source;
  gives_containers = wanted.containers;
  for (const TensorSpec& input : model.graph.inputs) {
    inputs.push_back(input.name);
    if (is_container(input)) container_inputs.insert(input.name);
  }
  Model prepared = model;
  sort_outputs(prepared.graph);
  if (computed.empty()) return;
  remove_dead_nodes(prepared.graph);
  if (!wanted.stock) {
    if (!is_part && load_in_parts(prepared, wanted)) return;
    make_portable(prepared);
    make_products_unsigned(prepared);
    lower_opset(prepared);
    fed_constants = feed_large_constants(prepared.graph, wanted.optimize);
  }
  try {
    open(prepared, wanted);
  } catch (const Ort::Exception& failure) {
    reject_unknown_operators(prepared, options);
    if (!wanted.stock && (open_blindly(prepared, wanted) || open_widened(prepared, wanted))) return;
    fail_runtime(model.source, failure, "Export that node with other types or an older opset.");
  }
}

bool OrtSession::State::load_in_parts(const Model& model, const OrtOptions& wanted) {
  for (const Model& part : parts_if_large(model)) {
    State& state = *parts.emplace_back(std::make_unique<State>());
    state.is_part = true;
    state.load(part, wanted);
  }
  if (parts.empty()) return false;
  std::set<std::string> needed(computed.begin(), computed.end());
  for (const std::unique_ptr<State>& part : std::views::reverse(parts)) {
    for (const std::string& input : part->inputs) {
      if (needed.insert(input).second) part->spent.push_back(input);
    }
  }
  return true;
}

TensorMap OrtSession::State::run_parts(const TensorMap& feed) {
  TensorMap values;
  for (const std::string& name : inputs) values[name] = feed.at(name);
  for (const std::unique_ptr<State>& part : parts) {
    values.merge(part->run(values));
    for (const std::string& name : part->spent) values.erase(name);
  }
  for (const std::string& name : inputs) values.erase(name);
  return values;
}

TensorMap OrtSession::State::run(const TensorMap& feed) {
  for (const std::string& name : inputs) {
    if (feed.contains(name) || container_inputs.contains(name)) continue;
    fail_input("Cannot run '{}': its input '{}' is missing. Feed it.", source, name);
  }
  TensorMap outputs = constant_outputs;
  for (const std::string& name : forwarded) {
    for (const std::string& entry : entries_of(feed, name)) outputs[entry] = feed.at(entry).clone();
  }
  if (!parts.empty()) outputs.merge(run_parts(feed));
  if (!parts.empty() || computed.empty()) return outputs;
  std::vector<Ort::Value> values;
  try {
    values = compute(feed);
  } catch (const Ort::Exception& failure) {
    fail_runtime(source, failure, "Check the inputs' shapes, types and values.");
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::string& name = computed[i];
    if (values[i].HasValue() && values[i].IsTensor()) {
      outputs[name] = to_tensor(std::move(values[i]));
    } else if (!gives_containers || !add_container(values[i], name, outputs)) {
      fail_input(
          "Cannot run '{}': its output '{}' is a sequence, map or empty optional. Choose outputs that are tensors.",
          source, name);
    }
  }
  return outputs;
}

OrtSession::OrtSession(const Model& model, const OrtOptions& options) : state_(std::make_unique<State>()) {
  state_->load(model, options);
}

OrtSession::~OrtSession() = default;

TensorMap OrtSession::run(const TensorMap& feed) const { return state_->run(feed); }

std::vector<std::string> unknown_operators(const Model& model, const OrtOptions& options) {
  const OrtOptions probing{.threads = 1, .optimize = false, .operator_libraries = options.operator_libraries};
  std::vector<std::string> names;
  for (const auto& [op, nodes] : find_unknown(model, session_options(model.graph, probing))) {
    names.insert(names.end(), nodes.begin(), nodes.end());
  }
  return names;
}

TensorMap evaluate_constants(const Model& model) {
  return OrtSession(model, {.threads = 1, .optimize = false}).run({});
}

}  // namespace octile
