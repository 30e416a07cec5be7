#pragma once

// Conversions between the IR and ONNX's protobuf messages, for this folder only.

#include <onnx/onnx_pb.h>

#include <string>

#include "graph/graph.h"

namespace octile {

/// Replaces each call of one of the model's own functions by its body. `source` names the model in errors.
void inline_functions(onnx::ModelProto& proto, const std::string& source);

/// The type stays Unknown if `type` is not that of a tensor.
TensorSpec read_spec(const std::string& name, const onnx::TypeProto& type);
/// Whether `type` is that of a sequence, map, optional or sparse tensor.
bool is_other_type(const onnx::TypeProto& type);

void write_type(const TensorSpec& spec, onnx::TypeProto& type);
void write_tensor(const Tensor& tensor, onnx::TensorProto& proto);
/// A sub-graph is left empty.
void write_attribute(const std::string& name, const Attribute& value, onnx::AttributeProto& proto);

}  // namespace octile
