// ONNX's inliner does the work, after a walk through every call that makes up for two things. The inliner has no limit,
// and a few functions that each call the next twice expand to billions of nodes. And it ignores attributes' defaults.

#include <onnx/inliner/inliner.h>

#include <map>
#include <set>
#include <string_view>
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

/// The attributes of one call.
struct Arguments {
  struct Value {
    onnx::AttributeProto* attribute = nullptr;
    const Arguments* scope = nullptr;  ///< What the references inside a sub-graph stand for.
  };
  std::map<std::string_view, Value> values;
};

struct Depth {
  int calls = 0;
  int graphs = 0;
};

class CallWalker {
 public:
  CallWalker(onnx::ModelProto& model, std::string source) : source_(std::move(source)) {
    for (onnx::FunctionProto& function : *model.mutable_functions()) {
      const Callee callee{&function, function.ByteSizeLong()};
      if (!callees_.emplace(key(function.domain(), function.name(), function.overload()), callee).second) {
        refuse(source_, formatted("'{}' is defined twice", function.name()));
      }
    }
  }

  /// Gives each call the defaults that it relies on, and fails once inlining would pass a limit.
  void walk(Nodes& nodes, const Arguments& scope, Depth depth) {
    count(nodes.size(), 0);
    for (onnx::NodeProto& node : nodes) {
      const auto callee = callees_.find(key(node.domain(), node.op_type(), node.overload()));
      if (callee == callees_.end()) {
        walk_attributes(node, scope, depth);
      } else {
        walk_call(node, callee->second, scope, depth);
      }
    }
  }

 private:
  using Key = std::tuple<std::string_view, std::string_view, std::string_view>;
  struct Callee {
    onnx::FunctionProto* function = nullptr;
    std::size_t bytes = 0;
  };

  static Key key(std::string_view domain, std::string_view name, std::string_view overload) {
    return {domain == "ai.onnx" ? "" : domain, name, overload};
  }

  void count(std::int64_t nodes, std::size_t bytes) {
    nodes_ += nodes;
    bytes_ += static_cast<std::int64_t>(bytes);
    if (nodes_ <= kMaxInlinedNodes && bytes_ <= kMaxInlinedBytes) return;
    refuse(source_, formatted("they expand to more than {} nodes or {} GiB", kMaxInlinedNodes, kMaxInlinedBytes >> 30));
  }

  /// Returns the attributes that have a value.
  Arguments walk_attributes(onnx::NodeProto& node, const Arguments& scope, Depth depth) {
    Arguments given;
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      count(0, sizeof(attribute));
      Arguments::Value value{&attribute, &scope};
      if (!attribute.ref_attr_name().empty()) {
        const auto referred = scope.values.find(attribute.ref_attr_name());
        if (referred == scope.values.end()) continue;
        value = referred->second;
        count(0, value.attribute->ByteSizeLong());
      }
      given.values[attribute.name()] = value;
      if (value.attribute->has_g()) walk_body(*value.attribute->mutable_g(), *value.scope, depth);
      for (onnx::GraphProto& body : *value.attribute->mutable_graphs()) walk_body(body, *value.scope, depth);
    }
    return given;
  }

  void walk_body(onnx::GraphProto& body, const Arguments& scope, Depth depth) {
    if (++depth.graphs > kMaxGraphDepth) {
      refuse(source_, formatted("their sub-graphs are nested more than {} deep", kMaxGraphDepth));
    }
    count(0, sizeof(body));
    walk(*body.mutable_node(), scope, depth);
  }

  void walk_call(onnx::NodeProto& call, const Callee& callee, const Arguments& scope, Depth depth) {
    if (++depth.calls > kMaxCallDepth) {
      refuse(source_, formatted("they call themselves, or each other more than {} deep", kMaxCallDepth));
    }
    count(0, callee.bytes);
    std::set<std::string_view> named;
    for (const onnx::AttributeProto& attribute : call.attribute()) named.insert(attribute.name());
    for (const onnx::AttributeProto& preset : callee.function->attribute_proto()) {
      count(0, sizeof(preset));
      if (!named.contains(preset.name())) *call.add_attribute() = preset;
    }
    const Arguments given = walk_attributes(call, scope, depth);
    for (const onnx::AttributeProto& preset : callee.function->attribute_proto()) {
      // The call is in a function, and other callers of that may set the attribute, so it cannot be rewritten.
      if (given.values.contains(preset.name())) continue;
      refuse(source_, formatted("'{}' has a default for '{}', but is passed an attribute that is not set",
                                callee.function->name(), preset.name()));
    }
    walk(*callee.function->mutable_node(), given, depth);
  }

  std::string source_;
  std::map<Key, Callee> callees_;
  std::int64_t nodes_ = 0;
  std::int64_t bytes_ = 0;
};

}  // namespace

void inline_functions(onnx::ModelProto& proto, const std::string& source) {
  if (proto.functions().empty()) return;
  CallWalker(proto, source).walk(*proto.mutable_graph()->mutable_node(), {}, {});
  try {
    onnx::inliner::InlineLocalFunctions(proto, /*convert_version=*/true);
  } catch (const std::exception& failure) {
    refuse(source, failure.what());
  }
}

}  // namespace octile
