// From the IR to ONNX files.

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <utility>

#include "core/error.h"
#include "core/files.h"
#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/onnx/proto.h"
#include "graph/onnx_io.h"

namespace octile {
namespace {

using onnx::AttributeProto;
using onnx::TensorProto;

/// Shape inference cannot read external data, and what it needs (shapes, axes, sizes) is smaller than this.
constexpr std::size_t kLargeConstant = 4096;

/// Where a constant's elements lie outside the model.
struct Place {
  std::string file;
  std::size_t offset = 0;
};
/// Stores a large constant of `graph` elsewhere, or returns a Place without a file to keep it in the model.
using Placer = std::function<Place(const Graph& graph, const std::string& name)>;

Place keep_inside(const Graph& /*graph*/, const std::string& /*name*/) { return {}; }

void write_tensor_type(const Tensor& tensor, TensorProto& proto) {
  proto.set_data_type(static_cast<int>(tensor.type()));
  proto.mutable_dims()->Add(tensor.shape().begin(), tensor.shape().end());
}

void set_entry(onnx::StringStringEntryProto& entry, const std::string& key, const std::string& value) {
  entry.set_key(key);
  entry.set_value(value);
}

void write_constant(const Graph& graph, const std::string& name, const Placer& placer, TensorProto& proto) {
  const Tensor& tensor = graph.constants.at(name);
  proto.set_name(name);
  const Place place = tensor.byte_size() >= kLargeConstant ? placer(graph, name) : Place{};
  if (place.file.empty()) return write_tensor(tensor, proto);
  write_tensor_type(tensor, proto);
  proto.set_data_location(TensorProto::EXTERNAL);
  set_entry(*proto.add_external_data(), "location", place.file);
  set_entry(*proto.add_external_data(), "offset", std::to_string(place.offset));
  set_entry(*proto.add_external_data(), "length", std::to_string(tensor.byte_size()));
}

void write_value(const Graph& graph, const TensorSpec& spec, onnx::ValueInfoProto& proto) {
  proto.set_name(spec.name);
  if (spec.type != DataType::Unknown) {
    write_type(spec, *proto.mutable_type());
  } else if (const auto other = graph.other_types.find(spec.name); other != graph.other_types.end()) {
    if (!proto.mutable_type()->ParseFromString(other->second.bytes)) proto.clear_type();
  }
}

/// Records the types that a reader cannot infer: those of a custom operator's outputs.
void write_custom_types(const Graph& graph, const Node& node, onnx::GraphProto& proto) {
  if (node.domain.empty()) return;
  for (const std::string& output : node.outputs) {
    const TensorSpec* spec = graph.spec(output);
    if (!spec || std::ranges::count(graph.outputs, output, &TensorSpec::name) > 0) continue;
    write_value(graph, {.name = output, .type = spec->type}, *proto.add_value_info());
  }
}

void write_graph(const Graph& graph, const Placer& placer, onnx::GraphProto& proto) {
  proto.set_name(graph.name.empty() ? "graph" : graph.name);
  for (const TensorSpec& input : graph.inputs) write_value(graph, input, *proto.add_input());
  for (const TensorSpec& output : graph.outputs) write_value(graph, output, *proto.add_output());
  for (const auto& [name, value] : graph.constants) write_constant(graph, name, placer, *proto.add_initializer());
  for (const Node& node : graph.nodes) {
    onnx::NodeProto& written = *proto.add_node();
    written.set_name(node.name);
    written.set_op_type(node.op);
    if (!node.domain.empty()) written.set_domain(node.domain);
    for (const std::string& input : node.inputs) written.add_input(input);
    for (const std::string& output : node.outputs) written.add_output(output);
    for (const auto& [key, value] : node.attributes) {
      AttributeProto& attribute = *written.add_attribute();
      write_attribute(key, value, attribute);
      if (const auto* body = std::get_if<std::shared_ptr<const Graph>>(&value)) {
        write_graph(**body, placer, *attribute.mutable_g());
      }
    }
    write_custom_types(graph, node, proto);
  }
}

/// The IR version that was released with `opset`. Exporters stamp their newest, which older runtimes refuse although
/// the model uses nothing new.
std::int64_t ir_version_for(std::int64_t opset) {
  constexpr std::array kFirstOpsets{15, 19, 21, 23, 24, 25};  // Of IR versions 8 and later.
  return 7 + std::ranges::count_if(kFirstOpsets, [&](int first) { return first <= opset; });
}

void require_fit(const Model& model, std::size_t bytes) {
  if (bytes <= std::numeric_limits<std::int32_t>::max()) return;
  fail_input("Cannot store the model '{}' in one piece: it is over 2 GB. Use it as ONNX with external data.",
             model.source);
}

std::string serialize(const Model& model, const Placer& placer) {
  onnx::ModelProto proto;
  proto.set_ir_version(ir_version_for(model.opsets.contains("") ? model.opsets.at("") : kMinimumOpset));
  proto.set_producer_name("octile");
  for (const auto& [domain, version] : model.opsets) {
    onnx::OperatorSetIdProto& opset = *proto.add_opset_import();
    opset.set_domain(domain);
    opset.set_version(version);
  }
  for (const auto& [key, value] : model.metadata) set_entry(*proto.add_metadata_props(), key, value);
  write_graph(model.graph, placer, *proto.mutable_graph());
  require_fit(model, proto.ByteSizeLong());
  return proto.SerializeAsString();
}

std::size_t constant_bytes(const Graph& graph) {
  std::size_t total = 0;
  for (const auto& [name, value] : graph.constants) total += value.byte_size();
  for (const Node& node : graph.nodes) for_each_body(node, [&](const Graph& body) { total += constant_bytes(body); });
  return total;
}

struct AttributeWriter {
  AttributeProto& proto;

  void operator()(std::int64_t value) const { typed(AttributeProto::INT).set_i(value); }
  void operator()(float value) const { typed(AttributeProto::FLOAT).set_f(value); }
  void operator()(const std::string& value) const { typed(AttributeProto::STRING).set_s(value); }
  void operator()(const Tensor& value) const { write_tensor(value, *typed(AttributeProto::TENSOR).mutable_t()); }
  void operator()(const std::vector<std::int64_t>& values) const {
    typed(AttributeProto::INTS).mutable_ints()->Add(values.begin(), values.end());
  }
  void operator()(const std::vector<float>& values) const {
    typed(AttributeProto::FLOATS).mutable_floats()->Add(values.begin(), values.end());
  }
  void operator()(const std::vector<std::string>& values) const {
    typed(AttributeProto::STRINGS).mutable_strings()->Add(values.begin(), values.end());
  }
  void operator()(const std::shared_ptr<const Graph>& /*body*/) const { typed(AttributeProto::GRAPH).mutable_g(); }
  void operator()(const Opaque& value) const {
    if (!proto.ParseFromString(value.bytes)) proto.Clear();
  }

  [[nodiscard]] AttributeProto& typed(AttributeProto::AttributeType type) const {
    proto.set_type(type);
    return proto;
  }
};

}  // namespace

void write_type(const TensorSpec& spec, onnx::TypeProto& type) {
  type.mutable_tensor_type()->set_elem_type(static_cast<int>(spec.type));
  if (!spec.has_rank) return;
  onnx::TensorShapeProto& shape = *type.mutable_tensor_type()->mutable_shape();
  for (std::size_t axis = 0; axis < spec.shape.size(); ++axis) {
    auto& dimension = *shape.add_dim();
    if (spec.shape[axis] >= 0) {
      dimension.set_dim_value(spec.shape[axis]);
    } else if (axis < spec.dim_names.size() && !spec.dim_names[axis].empty()) {
      dimension.set_dim_param(spec.dim_names[axis]);
    }
  }
}

void write_tensor(const Tensor& tensor, TensorProto& proto) {
  write_tensor_type(tensor, proto);
  if (tensor.type() == DataType::String) {
    const auto* text = static_cast<const std::string*>(tensor.data());
    proto.mutable_string_data()->Add(text, text + tensor.size());
  } else {
    proto.mutable_raw_data()->assign(static_cast<const char*>(tensor.data()), tensor.byte_size());
  }
}

void write_attribute(const std::string& name, const Attribute& value, AttributeProto& proto) {
  std::visit(AttributeWriter{proto}, value);
  proto.set_name(name);
}

std::string serialize_model(const Model& model) {
  require_fit(model, constant_bytes(model.graph));  // Before gigabytes are copied in vain.
  return serialize(model, keep_inside);
}

std::string serialize_without_weights(const Model& model, TensorMap& weights) {
  return serialize(model, [&](const Graph& graph, const std::string& name) {
    const Tensor& value = graph.constants.at(name);
    if (&graph != &model.graph || element_size(value.type()) == 0) return Place{};
    weights[name] = value;
    return Place{.file = "weights"};
  });
}

void save_model(const Model& model, const std::filesystem::path& path, std::size_t inline_limit) {
  if (constant_bytes(model.graph) <= inline_limit) return write_file(path, serialize_model(model));
  const std::filesystem::path data_path = path.string() + ".data";
  AtomicFile file(path);
  AtomicFile data(data_path);
  std::int64_t end = 0;
  file.write(serialize(model, [&](const Graph& graph, const std::string& name) {
    constexpr std::int64_t kPage = 4096;  // Lets any reader map each constant.
    const Tensor& value = graph.constants.at(name);
    const std::int64_t offset = round_up(end, kPage);
    data.write(std::string(offset - end, '\0'));
    data.write({static_cast<const std::byte*>(value.data()), value.byte_size()});
    end = offset + static_cast<std::int64_t>(value.byte_size());
    return Place{.file = data_path.filename().string(), .offset = static_cast<std::size_t>(offset)};
  }));
  FileSet both;
  file.commit();
  data.commit();
  both.publish();
}

}  // namespace octile
