// From ONNX files to the IR.

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/files.h"
#include "core/tensors.h"
#include "graph/defaults.h"
#include "graph/edit.h"
#include "graph/engine_operators.h"
#include "graph/model_limits.h"
#include "graph/onnx/external_data.h"
#include "graph/onnx/file_kinds.h"
#include "graph/onnx/proto.h"
#include "graph/onnx_io.h"
#include "graph/operators.h"
#include "graph/validate.h"

namespace octile {
namespace {

using onnx::AttributeProto;
using onnx::TensorProto;

std::string standard_as_empty(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

DataType read_data_type(int number) {
  return number > 0 && number <= std::numeric_limits<std::uint8_t>::max() ? static_cast<DataType>(number)
                                                                          : DataType::Unknown;
}

/// The low `width` bytes of each value: narrow types are stored widened in ONNX's typed fields.
template <typename Values>
std::string low_bytes(const Values& values, std::size_t width = sizeof(typename Values::value_type)) {
  width = std::min(width, sizeof(typename Values::value_type));
  std::string bytes(values.size() * width, '\0');
  for (int i = 0; i < values.size(); ++i) std::memcpy(&bytes[i * width], &values[i], width);
  return bytes;
}

/// Takes the elements out of `proto`, so that a model's weights are never held twice.
std::string take_bytes(TensorProto& proto, DataType type) {
  if (!proto.raw_data().empty()) return std::move(*proto.mutable_raw_data());
  const auto width = std::max<std::size_t>(element_size(type), 1);
  if (proto.float_data_size() > 0) return low_bytes(proto.float_data());
  if (proto.double_data_size() > 0) return low_bytes(proto.double_data());
  if (proto.int64_data_size() > 0) return low_bytes(proto.int64_data());
  if (proto.uint64_data_size() > 0) return low_bytes(proto.uint64_data(), width);
  return low_bytes(proto.int32_data(), width);
}

/// The value of a Constant node, unless it is a list of strings.
std::optional<Tensor> constant_value(const Node& node) {
  if (!node.is("Constant") || node.attributes.size() != 1 || node.outputs.size() != 1) return std::nullopt;
  const Attribute& value = node.attributes.begin()->second;
  if (const auto* tensor = std::get_if<Tensor>(&value)) return *tensor;
  if (const auto* number = std::get_if<float>(&value)) return Tensor::from<float>({}, {*number});
  if (const auto* number = std::get_if<std::int64_t>(&value)) return Tensor::from<std::int64_t>({}, {*number});
  if (const auto* list = std::get_if<std::vector<float>>(&value)) return Tensor::from({std::ssize(*list)}, *list);
  if (const auto* list = std::get_if<std::vector<std::int64_t>>(&value)) return integer_list(*list);
  return std::nullopt;
}

class GraphReader {
 public:
  GraphReader(const std::filesystem::path& file, const std::string& source) : source_(source), data_(file, source) {}

  Graph read_graph(onnx::GraphProto& proto) {
    const bool is_body = depth_ > 0;
    Graph graph{.name = proto.name()};
    for (TensorProto& tensor : *proto.mutable_initializer()) graph.constants[tensor.name()] = read_tensor(tensor);
    for (onnx::SparseTensorProto& sparse : *proto.mutable_sparse_initializer()) {
      graph.constants[sparse.values().name()] = read_sparse(sparse);
    }
    // Old exporters list every weight as an input too. Nobody feeds those.
    for (const onnx::ValueInfoProto& input : proto.input()) {
      if (!graph.constant(input.name())) graph.inputs.push_back(read_value(input, graph));
    }
    for (const onnx::ValueInfoProto& output : proto.output()) graph.outputs.push_back(read_value(output, graph));
    // Recorded shapes are often stale, but the types are all that is known about a custom operator's outputs.
    for (const onnx::ValueInfoProto& value : proto.value_info()) {
      const DataType type = read_value(value, graph).type;
      if (type != DataType::Unknown) graph.specs[value.name()] = {.name = value.name(), .type = type};
    }
    for (onnx::NodeProto& node_proto : *proto.mutable_node()) {
      Node node = read_node(node_proto);
      const std::optional<Tensor> value = constant_value(node);
      // Not every runtime lets a sub-graph return an initializer.
      const bool returned =
          value && is_body && std::ranges::count(graph.outputs, node.outputs[0], &TensorSpec::name) > 0;
      if (!value || returned || !graph.constants.emplace(node.outputs[0], *value).second) {
        graph.nodes.push_back(std::move(node));
      }
    }
    return graph;
  }

 private:
  static TensorSpec read_value(const onnx::ValueInfoProto& value, Graph& graph) {
    if (is_other_type(value.type())) graph.other_types[value.name()] = {value.type().SerializeAsString()};
    return read_spec(value.name(), value.type());
  }

  Tensor read_tensor(TensorProto& proto) {
    const DataType type = read_data_type(proto.data_type());
    const Shape shape(proto.dims().begin(), proto.dims().end());
    check_shape(proto, shape);
    if (type == DataType::String) {
      if (proto.string_data_size() != element_count(shape)) reject(proto, "a shape that its data does not fill");
      Tensor text(type, shape);
      std::ranges::copy(proto.string_data(), static_cast<std::string*>(text.data()));
      return text;
    }
    if (element_bits(type) == 0) reject(proto, formatted("the unknown element type {}", proto.data_type()));
    if (proto.data_location() == TensorProto::EXTERNAL) {
      std::map<std::string, std::string> fields;
      for (const auto& field : proto.external_data()) fields[field.key()] = field.value();
      return data_.read(proto.name(), type, shape, fields);
    }
    const auto bytes = std::make_shared<std::string>(take_bytes(proto, type));
    const Tensor tensor(type, shape, std::shared_ptr<void>(bytes, bytes->data()));
    if (bytes->size() != tensor.byte_size()) reject(proto, "a shape that its data does not fill");
    constexpr std::size_t kWorthSharing = 4096;
    return bytes->size() < kWorthSharing ? tensor.clone() : tensor;
  }

  /// The indices are either flat or a row of coordinates for each value.
  Tensor read_sparse(onnx::SparseTensorProto& proto) {
    const Tensor values = read_tensor(*proto.mutable_values());
    const std::vector<std::int64_t> indices = to_integers(read_tensor(*proto.mutable_indices()));
    const Shape shape(proto.dims().begin(), proto.dims().end());
    check_shape(proto.values(), shape);
    const std::int64_t width = element_size(values.type());
    if (width == 0) reject(proto.values(), "sparse elements that are not whole bytes");
    sparse_bytes_ += element_count(shape) * width;
    if (sparse_bytes_ > kMaxSparseBytes) {
      fail_input(
          "Cannot read the model '{}': its sparse constants fill more than the limit of {} GiB. Store them dense.",
          source_, kMaxSparseBytes >> 30);
    }
    Tensor dense(values.type(), shape);
    const Shape strides = std::ssize(indices) == values.size() ? Shape{1} : dense_strides(shape);
    const bool inside = std::ranges::all_of(indices, [&](std::int64_t i) { return i >= 0 && i < dense.size(); });
    if (!inside || std::ssize(indices) != values.size() * std::ssize(strides)) {
      reject(proto.values(), "sparse indices that do not fit");
    }
    for (std::int64_t i = 0; i < values.size(); ++i) {
      const std::int64_t position = std::inner_product(strides.begin(), strides.end(),
                                                       indices.begin() + i * std::ssize(strides), std::int64_t{0});
      if (position < 0 || position >= dense.size()) reject(proto.values(), "sparse indices that do not fit");
      std::copy_n(static_cast<const char*>(values.data()) + i * width, width,
                  static_cast<char*>(dense.data()) + position * width);
    }
    return dense;
  }

  std::shared_ptr<const Graph> read_body(onnx::GraphProto& proto) {
    if (++depth_ > kMaxGraphDepth) {
      fail_input("Cannot read the model '{}': its sub-graphs are nested more than {} deep. Export a flatter graph.",
                 source_, kMaxGraphDepth);
    }
    auto body = std::make_shared<const Graph>(read_graph(proto));
    --depth_;
    return body;
  }

  /// ONNX Runtime gets these as they are, so they must not hold paths that nobody has checked.
  [[nodiscard]] Opaque read_opaque(const AttributeProto& proto) const {
    const auto is_external = [](const TensorProto& tensor) { return tensor.data_location() == TensorProto::EXTERNAL; };
    const auto has_external = [&](const onnx::SparseTensorProto& sparse) {
      return is_external(sparse.values()) || is_external(sparse.indices());
    };
    if (proto.has_g() || !proto.graphs().empty() || is_external(proto.t()) || has_external(proto.sparse_tensor()) ||
        std::ranges::any_of(proto.tensors(), is_external) ||
        std::ranges::any_of(proto.sparse_tensors(), has_external)) {
      fail_input(
          "Cannot read the model '{}': its attribute '{}' holds sub-graphs or external data in a form that no operator "
          "takes. Export it again.",
          source_, proto.name());
    }
    return {proto.SerializeAsString()};
  }

  Attribute read_attribute(AttributeProto& proto) {
    switch (proto.type()) {
      case AttributeProto::INT: return std::int64_t{proto.i()};
      case AttributeProto::FLOAT: return proto.f();
      case AttributeProto::STRING: return proto.s();
      case AttributeProto::TENSOR: return read_tensor(*proto.mutable_t());
      case AttributeProto::INTS: return std::vector<std::int64_t>(proto.ints().begin(), proto.ints().end());
      case AttributeProto::FLOATS: return std::vector<float>(proto.floats().begin(), proto.floats().end());
      case AttributeProto::STRINGS: return std::vector<std::string>(proto.strings().begin(), proto.strings().end());
      case AttributeProto::GRAPH: return read_body(*proto.mutable_g());
      default: return read_opaque(proto);
    }
  }

  Node read_node(onnx::NodeProto& proto) {
    Node node{.name = proto.name(), .op = proto.op_type(), .domain = standard_as_empty(proto.domain())};
    node.inputs.assign(proto.input().begin(), proto.input().end());
    node.outputs.assign(proto.output().begin(), proto.output().end());
    for (AttributeProto& attribute : *proto.mutable_attribute()) {
      if (node.is("Constant") && attribute.has_sparse_tensor()) {
        node.attributes["value"] = read_sparse(*attribute.mutable_sparse_tensor());
      } else {
        node.attributes[attribute.name()] = read_attribute(attribute);
      }
    }
    return node;
  }

  void check_shape(const TensorProto& proto, const Shape& shape) const {
    if (std::ranges::any_of(shape, [](std::int64_t length) { return length < 0; })) reject(proto, "a negative size");
    if (const std::string excess = shape_excess(shape); !excess.empty()) reject(proto, excess);
  }

  [[noreturn]] void reject(const TensorProto& proto, const std::string& fault) const {
    fail_input("Cannot read the model '{}': the constant '{}' has {}. The file is damaged; copy or export it again.",
               source_, proto.name(), fault);
  }

  std::string source_;
  ExternalData data_;
  int depth_ = 0;
  std::int64_t sparse_bytes_ = 0;
};

onnx::ModelProto parse_proto(std::span<const std::byte> bytes, const std::string& source) {
  onnx::ModelProto proto;
  const bool parsed = bytes.size() <= std::numeric_limits<std::int32_t>::max() &&
                      proto.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
  // The opsets follow the graph in the file, so one that is cut between the two still parses.
  if (!parsed || !proto.has_graph() || proto.opset_import().empty()) {
    fail_input("Cannot read the model '{}': {}", source,
               explain_unreadable_model({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
  }
  inline_functions(proto, source);
  return proto;
}

/// Keeps only the domains in use: a runtime refuses a version that it does not know even if no node needs it.
void settle_opsets(Model& model) {
  std::map<std::string, std::int64_t> imported = std::exchange(model.opsets, {});
  imported.emplace("", kMinimumOpset);
  model.opsets[""] = imported[""];
  for_each_node(model.graph,
                [&](const Node& node) { model.opsets[node.domain] = imported.emplace(node.domain, 1).first->second; });
  if (model.opsets.contains(kEngineDomain)) {
    fail_input("Cannot read the model '{}': the domain '{}' is for the engine's own use. Rename it.", model.source,
               kEngineDomain);
  }
  if (imported[""] < 1 || imported[""] > kNewestReadableOpset) {
    fail_input("Cannot read the model '{}': it has opset {}, and the newest known is {}. Export it with opset 7 to {}.",
               model.source, imported[""], kNewestReadableOpset, newest_opset());
  }
}

Model read_model(onnx::ModelProto proto, const std::filesystem::path& file, const std::string& source) {
  Model model{.graph = GraphReader(file, source).read_graph(*proto.mutable_graph()),
              .ir_version = proto.ir_version(),
              .source = source};
  for (const auto& entry : proto.metadata_props()) model.metadata[entry.key()] = entry.value();
  for (const auto& opset : proto.opset_import()) model.opsets[standard_as_empty(opset.domain())] = opset.version();
  settle_model(model);
  return model;
}

}  // namespace

void settle_model(Model& model) {
  settle_opsets(model);
  sort_and_validate(model);
  make_names_unique(model.graph);
  check_sizes(model);
  downgrade_opset(model);
  check_attributes(model);
  upgrade_opset(model, kMinimumOpset);
}

TensorSpec read_spec(const std::string& name, const onnx::TypeProto& type) {
  const onnx::TypeProto::Tensor& tensor = type.tensor_type();
  TensorSpec spec{.name = name, .type = read_data_type(tensor.elem_type()), .has_rank = tensor.has_shape()};
  for (const auto& dimension : tensor.shape().dim()) {
    if (!dimension.dim_param().empty()) {
      spec.dim_names.resize(tensor.shape().dim_size());
      spec.dim_names[spec.shape.size()] = dimension.dim_param();
    }
    spec.shape.push_back(dimension.has_dim_value() ? std::max<std::int64_t>(dimension.dim_value(), -1) : -1);
  }
  return spec;
}

bool is_other_type(const onnx::TypeProto& type) {
  return !type.has_tensor_type() && type.value_case() != onnx::TypeProto::VALUE_NOT_SET;
}

Model load_model(const std::filesystem::path& path) { return load_model_feeding(path, {}).model; }

FedModel load_model_feeding(const std::filesystem::path& path, const std::set<std::string>& fed) {
  onnx::ModelProto proto = parse_proto(map_file(path, "model").bytes, path.string());
  FedModel loaded;
  auto& values = *proto.mutable_graph()->mutable_initializer();
  for (const onnx::ValueInfoProto& input : proto.graph().input()) {
    if (!fed.contains(input.name())) continue;
    const auto value = std::ranges::find(values, input.name(), &TensorProto::name);
    if (value == values.end()) continue;
    values.erase(value);
    loaded.fed_defaults.push_back(input.name());
  }
  loaded.model = read_model(std::move(proto), path, path.string());
  return loaded;
}

Model parse_model(std::span<const std::byte> bytes, const std::string& source) {
  return read_model(parse_proto(bytes, source), {}, source);
}

}  // namespace octile
