#include "provider/graph_import.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "core/error.h"
#include "engine/compiler/partition.h"

namespace octile::provider {
namespace {

/// From here on, ONNX Runtime numbers types differently from ONNX.
constexpr int kFirstRenumberedType = 24;

std::string standard_as_empty(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

Tensor borrowed(Ort::ConstValue value) {
  const Ort::TensorTypeAndShapeInfo info = value.GetTensorTypeAndShapeInfo();
  const auto type = static_cast<DataType>(info.GetElementType());
  if (info.GetElementCount() == 0) return {type, info.GetShape()};
  return {type, info.GetShape(), {std::shared_ptr<void>(), const_cast<void*>(value.GetTensorRawData())}};
}

/// Without a type unless it is a tensor of numbers.
TensorSpec spec_of(Ort::ConstValueInfo value) {
  TensorSpec spec{.name = value.GetName()};
  const OrtTypeInfo* known = nullptr;
  const Ort::Status status(Ort::GetApi().GetValueInfoTypeInfo(value, &known));
  const Ort::ConstTypeInfo type(known);
  if (!status.IsOK() || !known || type.GetONNXType() != ONNX_TYPE_TENSOR) return spec;
  const Ort::ConstTensorTypeAndShapeInfo tensor = type.GetTensorTypeAndShapeInfo();
  const ONNXTensorElementDataType element = tensor.GetElementType();
  if (element == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING || element >= kFirstRenumberedType) return spec;
  spec.type = static_cast<DataType>(element);
  spec.has_rank = Ort::GetApi().TensorTypeAndShape_HasShape(tensor);
  if (!spec.has_rank) return spec;
  spec.shape = tensor.GetShape();
  for (const char* name : tensor.GetSymbolicDimensions()) spec.dim_names.emplace_back(name ? name : "");
  return spec;
}

template <typename T>
T value_of(Ort::ConstOpAttr attribute) {
  T value{};
  Ort::ThrowOnError(attribute.GetValue(value));
  return value;
}

template <typename T>
std::vector<T> values_of(Ort::ConstOpAttr attribute) {
  std::vector<T> values;
  Ort::ThrowOnError(attribute.GetValueArray(values));
  return values;
}

/// Nothing for a sub-graph or a type.
std::optional<Attribute> attribute_of(Ort::ConstOpAttr attribute) {
  OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
  const Ort::Status status(Ort::GetApi().OpAttr_GetType(attribute, &type));
  switch (type) {
    case ORT_OP_ATTR_INT: return value_of<std::int64_t>(attribute);
    case ORT_OP_ATTR_FLOAT: return value_of<float>(attribute);
    case ORT_OP_ATTR_STRING: return value_of<std::string>(attribute);
    case ORT_OP_ATTR_INTS: return values_of<std::int64_t>(attribute);
    case ORT_OP_ATTR_FLOATS: return values_of<float>(attribute);
    case ORT_OP_ATTR_STRINGS: return values_of<std::string>(attribute);
    case ORT_OP_ATTR_TENSOR: {
      Ort::Value value;
      Ort::ThrowOnError(attribute.GetTensorAttributeAsOrtValue(value));
      if (value.GetTensorTypeAndShapeInfo().GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) return {};
      return borrowed(value.GetConst()).clone();
    }
    default: return std::nullopt;
  }
}

class Importer {
 public:
  explicit Importer(Ort::ConstGraph graph) {
    Model& model = imported_.model;
    const std::string file = std::filesystem::path(graph.GetModelPath()).string();
    model.source = file.empty() ? graph.GetName() : file;
    model.graph.name = graph.GetName();
    model.ir_version = graph.GetOnnxIRVersion();
    for (const Ort::OperatorSet& opset : graph.GetOperatorSets())
      model.opsets[standard_as_empty(opset.domain)] = opset.version;
    const Ort::ModelMetadata metadata = graph.GetModelMetadata();
    const Ort::AllocatorWithDefaultOptions allocator;
    for (const Ort::AllocatedStringPtr& key : metadata.GetCustomMetadataMapKeysAllocated(allocator))
      model.metadata[key.get()] = metadata.LookupCustomMetadataMapAllocated(key.get(), allocator).get();
    for (const Ort::ConstNode& node : graph.GetNodes()) add(node);
    for (const Ort::ConstValueInfo& output : graph.GetOutputs()) model.graph.outputs.push_back(spec_of(output));
  }

  ImportedGraph take() { return std::move(imported_); }

 private:
  /// Returns its name, and notes an obstacle for `node` if the engine cannot hold it.
  std::string declare(Ort::ConstValueInfo value, const std::string& node) {
    if (!value) return "";
    Graph& graph = imported_.model.graph;
    const TensorSpec spec = spec_of(value);
    const bool is_constant = value.IsConstantInitializer() && spec.type != DataType::Unknown;
    if (!is_constant && !compiler::can_cross_between_parts(spec))
      imported_.obstacles.emplace(node, formatted("the engine cannot hold the type of '{}'", spec.name));
    graph.specs[spec.name] = spec;
    if (is_constant && !graph.constant(spec.name)) {
      Ort::ConstValue constant;
      Ort::ThrowOnError(value.GetInitializer(constant));
      graph.constants[spec.name] = borrowed(constant);
    }
    return spec.name;
  }

  /// Exporters write an If for a choice that follows from shapes, which the engine makes when it compiles.
  static bool add_branches(Ort::ConstNode given, Node& node) {
    for (const auto& [key, branch] : given.GetSubgraphs()) {
      ImportedGraph imported = Importer(branch).take();
      Graph& graph = imported.model.graph;
      // What a branch only passes on has not been declared.
      const auto is_computed = [&](const TensorSpec& output) { return graph.spec(output.name) != nullptr; };
      if (!imported.obstacles.empty() || !std::ranges::all_of(graph.outputs, is_computed)) {
        node.attributes.clear();
        return false;
      }
      for (const Ort::ConstValueInfo& captured : given.GetImplicitInputs()) graph.constants.erase(captured.GetName());
      for (auto& [name, constant] : graph.constants) constant = constant.clone();
      graph.inputs.clear();
      graph.specs.clear();
      node.attributes[key] = std::make_shared<const Graph>(std::move(graph));
    }
    return true;
  }

  void add(Ort::ConstNode given) {
    Node node{.name = given.GetName(), .op = given.GetOperatorType(), .domain = standard_as_empty(given.GetDomain())};
    while (node.name.empty() || imported_.nodes.contains(node.name))
      node.name = formatted("{}_{}", node.name.empty() ? node.op : node.name, given.GetId());
    imported_.nodes[node.name] = given;
    if (const std::string provider = given.GetEpName(); !provider.empty())
      imported_.obstacles.emplace(node.name, provider + " has taken it");
    if (!node.domain.empty() && node.domain != "com.microsoft")
      imported_.obstacles.emplace(node.name, formatted("the engine has no kernel for {}.{}", node.domain, node.op));
    const bool has_branches = node.is("If") && add_branches(given, node);
    for (const Ort::ConstOpAttr& attribute : given.GetAttributes()) {
      if (std::optional<Attribute> value = attribute_of(attribute)) {
        node.attributes[attribute.GetName()] = *std::move(value);
      } else if (!has_branches) {
        imported_.obstacles.emplace(node.name, "the host runs control flow, and offers its sub-graphs separately");
      }
    }
    for (const auto& inputs : {given.GetInputs(), given.GetImplicitInputs()}) {
      for (const Ort::ConstValueInfo& input : inputs) node.inputs.push_back(declare(input, node.name));
    }
    for (const Ort::ConstValueInfo& output : given.GetOutputs()) node.outputs.push_back(declare(output, node.name));

    Graph& graph = imported_.model.graph;
    for (const std::string& input : node.inputs) {
      if (!input.empty() && !graph.constant(input) && defined_.insert(input).second)
        graph.inputs.push_back(*graph.spec(input));
    }
    defined_.insert(node.outputs.begin(), node.outputs.end());
    if (has_branches) node.inputs.resize(1);  // The others are captured.
    graph.nodes.push_back(std::move(node));
  }

  ImportedGraph imported_;
  std::set<std::string> defined_;
};

}  // namespace

ImportedGraph import_graph(Ort::ConstGraph graph) { return Importer(graph).take(); }

}  // namespace octile::provider
