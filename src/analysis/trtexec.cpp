#include "analysis/trtexec.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>

#include "core/error.h"
#include "core/files.h"
#include "core/json_limits.h"
#include "core/tensors.h"
#include "core/text.h"
#include "engine/layers.h"

namespace octile {
namespace {

using Json = nlohmann::json;

/// Formats are free text, such as "Thirty-two wide channel vectorized row major Int8 format".
struct Phrase {
  std::string_view words;
  std::string_view meaning;
  int bytes = 0;
};

// The first that occurs wins.
constexpr std::array<Phrase, 13> kTypes{{{"uint8", "uint8", 1},
                                         {"int8", "int8", 1},
                                         {"fp8", "fp8", 1},
                                         {"int4", "int4", 1},
                                         {"bf16", "bf16", 2},
                                         {"bfloat16", "bf16", 2},
                                         {"fp16", "fp16", 2},
                                         {"half", "fp16", 2},
                                         {"fp32", "fp32", 4},
                                         {"float", "fp32", 4},
                                         {"int32", "int32", 4},
                                         {"int64", "int64", 8},
                                         {"bool", "bool", 1}}};
constexpr std::array<Phrase, 6> kLayouts{{{"channel major", "NHWC"},
                                          {"thirty-two wide", "NC/32HW32"},
                                          {"sixteen wide", "NC/16HW16"},
                                          {"four wide", "NC/4HW4"},
                                          {"two wide", "NC/2HW2"},
                                          {"row major", "row-major"}}};

Phrase find_phrase(const std::string& text, std::span<const Phrase> phrases) {
  const std::string lower = lower_case(text);
  const auto found = std::ranges::find_if(
      phrases, [&](const Phrase& phrase) { return lower.find(phrase.words) != std::string::npos; });
  return found == phrases.end() ? Phrase{} : *found;
}

struct Port {
  std::string name;
  std::string type;
  std::string layout;
  Shape shape;
  std::int64_t elements = 0;  ///< 0 if a dimension is dynamic.
  std::int64_t bytes = 0;
};

/// 0 for what is no whole number: the library would convert a fraction of any size unchecked.
std::int64_t whole_number(const Json& value) { return value.is_number_integer() ? value.get<std::int64_t>() : 0; }

std::vector<Port> read_ports(const Json& layer, const char* key) {
  std::vector<Port> ports;
  for (const Json& tensor : layer.value(key, Json::array())) {
    const std::string both = tensor.value("Format/Datatype", "");
    const Phrase type = find_phrase(tensor.value("Datatype", both), kTypes);
    Port& port = ports.emplace_back(tensor.value("Name", ""), std::string(type.meaning),
                                    std::string(find_phrase(tensor.value("Format", both), kLayouts).meaning));
    for (const Json& size : tensor.value("Dimensions", Json::array())) port.shape.push_back(whole_number(size));
    if (std::ranges::all_of(port.shape, [](std::int64_t size) { return size > 0; }))
      port.elements = element_count(port.shape);
    port.bytes = port.elements * type.bytes;
  }
  return ports;
}

std::string types_of(const std::vector<Port>& ports) {
  std::vector<std::string> types(ports.size());
  std::ranges::transform(ports, types.begin(), &Port::type);
  return precisions_text(types);
}

/// Newer releases list the ONNX nodes in the metadata; older ones only join their names.
std::vector<std::string> nodes_of(const std::string& name, const std::string& metadata) {
  constexpr std::string_view kTag = "[ONNX Layer: ";
  std::vector<std::string> nodes;
  for (std::size_t at = metadata.find(kTag); at != std::string::npos;) {
    const std::size_t first = at + kTag.size();
    at = metadata.find(kTag, first);
    const std::string entry = metadata.substr(first, at - first);
    nodes.push_back(entry.substr(0, entry.rfind(']')));
  }
  if (!nodes.empty()) return nodes;
  std::size_t first = 0;
  for (std::size_t at = 0; (at = name.find(" + ", first)) != std::string::npos; first = at + 3)
    nodes.push_back(name.substr(first, at - first));
  nodes.push_back(name.substr(first));
  return nodes;
}

std::int64_t multiply_adds_of(const Json& layer, const std::vector<Port>& inputs, const std::vector<Port>& outputs) {
  if (inputs.empty() || outputs.empty() || inputs[0].shape.size() < 2 || outputs[0].elements == 0) return 0;
  const std::int64_t weights = whole_number(layer.value("Weights", Json::object()).value("Count", Json()));
  const std::string kind = lower_case(layer.value("LayerType", "") + layer.value("ParameterType", ""));
  const Port& moved = kind.find("deconv") != std::string::npos ? inputs[0] : outputs[0];
  if (weights > 0 && moved.elements > 0 && moved.shape.size() > 1)
    return element_count({moved.elements / moved.shape[1], weights});
  const bool is_product = kind.find("gemm") != std::string::npos || kind.find("matrixmultiply") != std::string::npos;
  return is_product && inputs[0].elements > 0 ? element_count({outputs[0].elements, inputs[0].shape.back()}) : 0;
}

/// TensorRT gives no reasons, so these are read off the formats.
std::string reason_for(const Json& layer, const std::vector<Port>& inputs, const std::vector<Port>& outputs) {
  if (inputs.empty() || outputs.empty()) return "";
  const Port& from = inputs[0];
  const Port& to = outputs[0];
  const std::string type = layer.value("LayerType", "");
  if (type == "NoOp") return "";
  if (type == "Reformat") {
    if (from.type == to.type) return formatted("copies '{}' for a layer that needs another layout or place", from.name);
    return formatted("converts '{}' from {} to {}{}", from.name, from.type, to.type,
                     layer.value("Origin", "") == "QDQ" ? ", for a Q/DQ pair that joined no layer" : "");
  }
  const auto is_real = [](const Port& port) { return port.type.starts_with("fp") || port.type == "bf16"; };
  const auto real = std::ranges::find_if(inputs, is_real);
  if (real != inputs.end()) return formatted("its input '{}' is not in INT8", real->name);
  return is_real(to) ? formatted("writes {}, because not every reader of '{}' takes INT8", to.type, to.name) : "";
}

LayerReport read_layer(const Json& layer) {
  const std::string name = layer.is_string() ? layer.get<std::string>() : layer.at("Name").get<std::string>();
  if (layer.is_string()) return {.name = name, .nodes = nodes_of(name, "")};
  const std::vector<Port> inputs = read_ports(layer, "Inputs");
  const std::vector<Port> outputs = read_ports(layer, "Outputs");
  const std::string tactic = layer.value("TacticName", "");
  LayerReport report{.name = name,
                     .nodes = nodes_of(name, layer.value("Metadata", "")),
                     .kernel = tactic.empty() ? layer.value("LayerType", "") : tactic,
                     .precision = inputs.empty() ? "" : inputs[0].type,
                     .multiply_adds = multiply_adds_of(layer, inputs, outputs),
                     .reason = reason_for(layer, inputs, outputs),
                     .input_precision = types_of(inputs),
                     .output_precision = types_of(outputs),
                     .converts = layer.value("LayerType", "") == "Reformat"};
  if (!inputs.empty() && !outputs.empty()) report.layout = layouts_text(inputs[0].layout, outputs[0].layout);
  for (const auto* ports : {&inputs, &outputs}) {
    for (const Port& port : *ports) report.bytes += port.bytes;
  }
  return report;
}

/// The first entry only counts the runs.
std::vector<LayerReport> read_profile(const Json& entries) {
  std::vector<LayerReport> layers;
  for (const Json& entry : entries) {
    if (entry.contains("count")) continue;
    layers.push_back(read_layer(entry.at("name").get<std::string>()));
    layers.back().ms = entry.at(entry.contains("medianMs") ? "medianMs" : "averageMs").get<double>();
  }
  return layers;
}

[[noreturn]] void fail_file(const std::filesystem::path& file, const std::string& cause) {
  fail_input("Cannot read '{}': {}. Give a file that trtexec wrote for --exportLayerInfo or --exportProfile.",
             file.string(), cause);
}

}  // namespace

TrtexecEngine read_trtexec(const std::vector<std::filesystem::path>& files) {
  TrtexecEngine engine;
  std::vector<LayerReport> timed;
  for (const std::filesystem::path& file : files) {
    const MappedFile content = map_file(file, "trtexec file");
    if (const std::string excess = json_excess(content.text()); !excess.empty()) fail_file(file, excess);
    const Json json = Json::parse(content.text(), nullptr, false);
    if (json.is_discarded()) fail_file(file, "it is not JSON in UTF-8, or it is cut short");
    std::vector<LayerReport>& layers = json.is_array() ? timed : engine.layers;
    if (!layers.empty()) fail_file(file, "the other file is of the same kind");
    try {
      if (json.is_array()) {
        layers = read_profile(json);
      } else {
        for (const Json& layer : json.at("Layers")) layers.push_back(read_layer(layer));
      }
    } catch (const Json::exception&) {
      fail_file(file, "its entries are not layers");
    }
    if (layers.empty()) fail_file(file, "it lists no layers");
  }
  engine.timed = !timed.empty();
  engine.detailed = std::ranges::any_of(engine.layers, [](const LayerReport& layer) { return !layer.kernel.empty(); });
  if (engine.layers.empty()) engine.layers = timed;

  std::multimap<std::string, LayerReport*> by_name;
  for (LayerReport& layer : engine.layers) by_name.emplace(layer.name, &layer);
  for (const LayerReport& entry : timed) {
    const auto found = by_name.lower_bound(entry.name);
    if (found == by_name.end() || found->first != entry.name) {
      fail_input("'{}' and '{}' are of different engines: only the profile has the layer '{}'. Export both in one run.",
                 files.front().string(), files.back().string(), entry.name);
    }
    by_name.extract(found).mapped()->ms = entry.ms;
  }
  return engine;
}

}  // namespace octile
