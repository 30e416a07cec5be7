#pragma once

// The work that layers do, as `inspect` reports it.

#include <string>
#include <vector>

#include "engine/backend.h"
#include "engine/compiler/partition.h"
#include "engine/ort/ort_session.h"
#include "engine/session.h"
#include "engine/sized_program.h"

namespace octile {

/// One row for each kernel of the executable that was made from `sized`, without times.
std::vector<LayerReport> describe_kernels(const SizedProgram& sized, const Executable& executable);

/// One row for each node of a model that ONNX Runtime ran on `feed` in `ms` milliseconds.
std::vector<LayerReport> describe_fallback(Model model, const TensorMap& feed, const compiler::Fallbacks& fallbacks,
                                           const OrtOptions& options, double ms);

/// `LayerReport::input_precision` for tensors of these types: each once, joined by "+".
std::string precisions_text(const std::vector<std::string>& types);
/// `LayerReport::layout` for a kernel that reads one layout and writes another. Either may be unknown, and empty.
std::string layouts_text(const std::string& from, const std::string& to);

/// Whether one thread would be done with a specialized graph before others had woken up.
bool is_little_work(const Graph& graph);

}  // namespace octile
