// Changes a model field by field and node by node. The fuzzer cannot see into protobuf or ONNX's rules, and almost no
// change of bytes gets past them.

#include <onnx/defs/schema.h>
#include <onnx/onnx_pb.h>

#include <algorithm>
#include <array>
#include <limits>
#include <random>

#include "core/error.h"
#include "core/tensors.h"
#include "fuzz/targets/targets.h"

namespace octile::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using onnx::AttributeProto;
using onnx::OpSchema;
using Int64 = std::numeric_limits<std::int64_t>;
using Float = std::numeric_limits<float>;

constexpr std::array<std::int64_t, 14> kEdges{
    -1,       -5,       17,       255,      1 << 15,      1 << 16,     1 << 30, (1L << 31) - 1,
    1L << 31, 1L << 32, 1L << 35, 1L << 62, Int64::max(), Int64::min()};
constexpr std::array kReals{0.0F, 0.5F, 1.0F, 2.0F, -1.0F, 1e-40F, 1e30F, Float::infinity(), Float::quiet_NaN()};
constexpr std::array kWords{"",        "SAME_UPPER", "SAME_LOWER", "VALID",         "edge",          "reflect",
                            "nearest", "linear",     "CRD",        "align_corners", "asymmetric",    "bidirectional",
                            "reverse", "tanh",       "ij,j->i",    "...ii->...i",   "com.microsoft", "../weights",
                            "N"};
constexpr std::array kTypes{DataType::Float32, DataType::Int64, DataType::Int64,   DataType::Int8,   DataType::UInt8,
                            DataType::Int32,   DataType::Bool,  DataType::Float16, DataType::Float64};

/// Sorted, because the registry's own order may differ between runs.
const std::vector<std::string>& standard_operators() {
  static const std::vector<std::string> kNames = [] {
    std::vector<std::string> names;
    for (const OpSchema& schema : onnx::OpSchemaRegistry::get_all_schemas()) {
      if (schema.domain().empty()) names.push_back(schema.Name());
    }
    std::ranges::sort(names);
    return names;
  }();
  return kNames;
}

class Mutator {
 public:
  Mutator(onnx::ModelProto& model, std::uint32_t seed) : model_(model), graph_(*model.mutable_graph()), random_(seed) {}

  void change_something() {
    const int choice = below(10);
    if (choice < 3 || graph_.node().empty()) return change_field(model_);
    onnx::NodeProto& node = *graph_.mutable_node(below(graph_.node_size()));
    if (choice < 5) return add_attribute(node);
    if (choice < 6) return add_node();
    if (choice < 7) return change_input(node);
    if (choice < 9 && !graph_.initializer().empty()) {
      return change_constant(*graph_.mutable_initializer(below(graph_.initializer_size())));
    }
    if (!graph_.input().empty()) change_field(*graph_.mutable_input(below(graph_.input_size()))->mutable_type());
  }

 private:
  int below(std::size_t count) { return static_cast<int>(random_() % count); }
  bool one_in(int count) { return below(count) == 0; }
  template <typename List>
  auto any_of(const List& list) {
    return list[below(list.size())];
  }

  std::int64_t integer() { return one_in(4) ? any_of(kEdges) : below(6) - 1; }

  std::string tensor_name() {
    std::vector<std::string> names{""};
    for (const onnx::ValueInfoProto& input : graph_.input()) names.push_back(input.name());
    for (const onnx::NodeProto& node : graph_.node())
      names.insert(names.end(), node.output().begin(), node.output().end());
    return any_of(names);
  }

  std::string fresh_name() { return formatted("t{}", below(10000)); }

  std::string text_for(const FieldDescriptor& field) {
    if (field.name() == "op_type") return any_of(standard_operators());
    return field.name() == "s" || one_in(4) ? any_of(kWords) : tensor_name();
  }

  /// Walks down to a field, mostly one that is set, and changes, adds or removes a value.
  void change_field(Message& message) {
    const google::protobuf::Reflection& access = *message.GetReflection();
    std::vector<const FieldDescriptor*> set;
    access.ListFields(message, &set);
    const auto& type = *message.GetDescriptor();
    const FieldDescriptor* field = set.empty() || one_in(12) ? type.field(below(type.field_count())) : any_of(set);
    if (&message == &model_ && !one_in(4)) field = type.FindFieldByName("graph");
    if (&message == &graph_ && one_in(2)) field = type.FindFieldByName("node");
    if (!field->is_repeated()) return one_in(20) ? access.ClearField(&message, field) : set_field(message, field);

    const int size = access.FieldSize(message, field);
    if (size == 0 || one_in(12)) return append_to_field(message, field);
    const int index = below(size);
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE && !one_in(12)) {
      return change_field(*access.MutableRepeatedMessage(&message, field, index));
    }
    const bool replace = field->cpp_type() != FieldDescriptor::CPPTYPE_MESSAGE && !one_in(6);
    if (replace) append_to_field(message, field);
    access.SwapElements(&message, field, index, access.FieldSize(message, field) - 1);
    access.RemoveLast(&message, field);
  }

  void set_field(Message& message, const FieldDescriptor* field) {
    const google::protobuf::Reflection& access = *message.GetReflection();
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_MESSAGE: return change_field(*access.MutableMessage(&message, field));
      case FieldDescriptor::CPPTYPE_STRING: return access.SetString(&message, field, text_for(*field));
      case FieldDescriptor::CPPTYPE_FLOAT: return access.SetFloat(&message, field, any_of(kReals));
      case FieldDescriptor::CPPTYPE_INT32: return access.SetInt32(&message, field, below(28));  // An element type.
      case FieldDescriptor::CPPTYPE_INT64:
        return access.SetInt64(&message, field, field->name() == "version" ? below(28) : integer());
      case FieldDescriptor::CPPTYPE_ENUM:
        return access.SetEnum(&message, field, field->enum_type()->value(below(field->enum_type()->value_count())));
      default: return;
    }
  }

  void append_to_field(Message& message, const FieldDescriptor* field) {
    const google::protobuf::Reflection& access = *message.GetReflection();
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_MESSAGE: return change_field(*access.AddMessage(&message, field));
      case FieldDescriptor::CPPTYPE_STRING: return access.AddString(&message, field, text_for(*field));
      case FieldDescriptor::CPPTYPE_FLOAT: return access.AddFloat(&message, field, any_of(kReals));
      case FieldDescriptor::CPPTYPE_DOUBLE: return access.AddDouble(&message, field, any_of(kReals));
      case FieldDescriptor::CPPTYPE_INT32: return access.AddInt32(&message, field, static_cast<int>(integer()));
      case FieldDescriptor::CPPTYPE_UINT64: return access.AddUInt64(&message, field, integer());
      default: return access.AddInt64(&message, field, integer());
    }
  }

  void fill(onnx::TensorProto& proto, DataType type, const Shape& shape) {
    const std::string name = proto.name();
    proto.Clear();
    proto.set_name(name);
    proto.set_data_type(static_cast<int>(type));
    proto.mutable_dims()->Add(shape.begin(), shape.end());
    std::vector<std::int64_t> integers(element_count(shape));
    std::vector<float> reals(integers.size());
    std::ranges::generate(integers, [&] { return integer(); });
    std::ranges::generate(reals, [&] { return one_in(3) ? any_of(kReals) : 1.0F; });
    const Tensor value = cast(is_float(type) ? Tensor::from(shape, reals) : Tensor::from(shape, integers), type);
    proto.set_raw_data(value.data(), value.byte_size());
  }

  Shape small_shape() {
    Shape shape(one_in(2) ? 1 : below(6));
    std::ranges::generate(shape, [&] { return one_in(12) ? 0 : 1 + below(shape.size() == 1 ? 8 : 3); });
    return shape;
  }

  /// Keeps its elements and its shape in agreement, which `change_field` seldom does.
  void change_constant(onnx::TensorProto& proto) {
    if (!proto.int64_data().empty() && !one_in(3))
      return proto.set_int64_data(below(proto.int64_data_size()), integer());
    const auto own_type = static_cast<DataType>(proto.data_type());
    const DataType type = one_in(5) || std::ranges::count(kTypes, own_type) == 0 ? any_of(kTypes) : own_type;
    Shape shape(proto.dims().begin(), proto.dims().end());
    if (shape.size() > 4 || one_in(3)) shape = small_shape();
    for (std::int64_t& size : shape) size = size < 0 || size > 16 || one_in(6) ? below(5) : size;
    fill(proto, type, shape);
  }

  std::string operand(bool constant) {
    if (!constant) return tensor_name();
    onnx::TensorProto& proto = *graph_.add_initializer();
    proto.set_name(fresh_name());
    const DataType type = any_of(kTypes);
    fill(proto, type, small_shape());
    return proto.name();
  }

  void change_input(onnx::NodeProto& node) {
    const int index = below(node.input_size() + 1);
    *(index < node.input_size() ? node.mutable_input(index) : node.add_input()) = operand(one_in(2));
  }

  [[nodiscard]] const OpSchema* schema_of(const std::string& op) const {
    const std::int64_t opset = model_.opset_import().empty() ? 1 : model_.opset_import(0).version();
    return onnx::OpSchemaRegistry::Schema(op, static_cast<int>(opset));
  }

  void set_attribute(onnx::NodeProto& node, const OpSchema::Attribute& wanted) {
    AttributeProto& attribute = *node.add_attribute();  // The last of a name counts.
    attribute.set_name(wanted.name);
    attribute.set_type(wanted.type);
    if (wanted.type == AttributeProto::INT) attribute.set_i(integer());
    if (wanted.type == AttributeProto::FLOAT) attribute.set_f(any_of(kReals));
    if (wanted.type == AttributeProto::STRING) attribute.set_s(any_of(kWords));
    if (wanted.type == AttributeProto::TENSOR) fill(*attribute.mutable_t(), any_of(kTypes), {1});
    for (int count = one_in(3) ? below(6) : wanted.name == "pads" ? 4 : 2; count > 0; --count) {
      if (wanted.type == AttributeProto::INTS) attribute.add_ints(one_in(2) ? 1 : integer());
      if (wanted.type == AttributeProto::FLOATS) attribute.add_floats(any_of(kReals));
      if (wanted.type == AttributeProto::STRINGS) attribute.add_strings(any_of(kWords));
    }
  }

  void add_attribute(onnx::NodeProto& node) {
    const OpSchema* schema = schema_of(node.op_type());
    if (!schema || schema->attributes().empty()) return change_field(node);
    set_attribute(node, std::next(schema->attributes().begin(), below(schema->attributes().size()))->second);
  }

  /// Any standard operator, with the inputs and attributes that it needs, as a further output of the graph.
  void add_node() {
    const OpSchema* schema = schema_of(any_of(standard_operators()));
    if (!schema) return;
    onnx::NodeProto node;
    node.set_op_type(schema->Name());
    for (int i = 0; i < schema->min_input() || (i < schema->max_input() && one_in(2)); ++i) {
      node.add_input(operand(one_in(i == 0 ? 4 : 2)));
    }
    for (int i = 0; i < std::max(schema->min_output(), 1) || (i < schema->max_output() && one_in(2)); ++i) {
      node.add_output(fresh_name());
    }
    for (const auto& [name, attribute] : schema->attributes()) {
      if (attribute.required || one_in(4)) set_attribute(node, attribute);
    }
    graph_.add_output()->set_name(node.output(0));
    *graph_.add_node() = std::move(node);
  }

  onnx::ModelProto& model_;
  onnx::GraphProto& graph_;
  std::mt19937 random_;
};

}  // namespace

std::optional<std::string> mutate_model(std::string_view input, std::uint32_t seed) {
  onnx::ModelProto model;
  if (seed % 16 == 0 || !model.ParseFromArray(input.data(), static_cast<int>(input.size()))) return std::nullopt;
  Mutator(model, seed).change_something();
  return model.SerializeAsString();
}

}  // namespace octile::fuzz
