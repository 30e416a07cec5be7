// A few functions that each call the next twice expand to billions of nodes, so the result is measured first.

#include <onnx/inliner/inliner.h>

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>

#include "core/error.h"
#include "graph/model_limits.h"
#include "graph/onnx/proto.h"

namespace octile {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

[[noreturn]] void refuse(const std::string& source, const std::string& cause) {
  fail_input("Cannot read the model '{}': its functions cannot be inlined ({}). Export it without functions.", source,
             cause);
}

/// What inlining adds, in doubles because they do not wrap around.
struct Expansion {
  double nodes = 0;
  double bytes = 0;
  double references = 0;  ///< Attributes that become copies of a call's.
  int depth = 0;          ///< Of the calls.

  void add(const Expansion& other) {
    nodes += other.nodes;
    bytes += other.bytes;
    references += other.references;
    depth = std::max(depth, other.depth);
  }
};

class ExpansionMeter {
 public:
  ExpansionMeter(const onnx::ModelProto& model, std::string source) : source_(std::move(source)) {
    for (const onnx::FunctionProto& function : model.functions()) {
      if (!functions_.emplace(key(function.domain(), function.name(), function.overload()), Entry{&function}).second) {
        refuse(source_, formatted("'{}' is defined twice", function.name()));
      }
      for (const onnx::AttributeProto& preset : function.attribute_proto()) note_argument(preset);
    }
  }

  void check(const Nodes& nodes) {
    const Expansion total = measure(nodes, 0);
    if (total.nodes > kMaxInlinedNodes || total.bytes + total.references * largest_argument_ > kMaxInlinedBytes) {
      refuse(source_,
             formatted("they expand to more than {} nodes or {} GiB", kMaxInlinedNodes, kMaxInlinedBytes >> 30));
    }
  }

 private:
  using Key = std::tuple<std::string, std::string, std::string>;
  struct Entry {
    const onnx::FunctionProto* function = nullptr;
    std::optional<Expansion> expansion;
  };

  static Key key(const std::string& domain, const std::string& name, const std::string& overload) {
    return {domain == "ai.onnx" ? "" : domain, name, overload};
  }

  void note_argument(const onnx::AttributeProto& argument) {
    if (argument.has_g() || !argument.graphs().empty()) refuse(source_, "one takes a sub-graph as an attribute");
    largest_argument_ = std::max(largest_argument_, static_cast<double>(argument.ByteSizeLong()));
  }

  /// `level` counts the calls that lead to these nodes.
  Expansion measure(const Nodes& nodes, int level) {
    Expansion total{.nodes = level > 0 ? static_cast<double>(nodes.size()) : 0};
    for (const onnx::NodeProto& node : nodes) {
      const auto called = functions_.find(key(node.domain(), node.op_type(), node.overload()));
      for (const onnx::AttributeProto& attribute : node.attribute()) {
        if (called != functions_.end()) note_argument(attribute);
        if (attribute.has_ref_attr_name()) ++total.references;
        total.add(measure(attribute.g().node(), level));
        for (const onnx::GraphProto& graph : attribute.graphs()) total.add(measure(graph.node(), level));
      }
      if (called != functions_.end()) total.add(measure_call(called->second, level + 1));
    }
    return total;
  }

  Expansion measure_call(Entry& entry, int level) {
    if (level + entry.expansion.value_or(Expansion{.depth = 1}).depth > kMaxCallDepth + 1) {
      refuse(source_, formatted("they call themselves, or each other more than {} deep", kMaxCallDepth));
    }
    if (!entry.expansion) {
      Expansion body = measure(entry.function->node(), level);
      body.bytes += static_cast<double>(entry.function->ByteSizeLong());
      ++body.depth;
      entry.expansion = body;
    }
    return *entry.expansion;
  }

  std::string source_;
  std::map<Key, Entry> functions_;
  double largest_argument_ = 0;
};

}  // namespace

void inline_functions(onnx::ModelProto& proto, const std::string& source) {
  if (proto.functions().empty()) return;
  ExpansionMeter(proto, source).check(proto.graph().node());
  try {
    onnx::inliner::InlineLocalFunctions(proto, /*convert_version=*/true);
  } catch (const std::exception& failure) {
    refuse(source, failure.what());
  }
}

}  // namespace octile
