#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "engine/compiler/compiler.h"
#include "engine/runner.h"

namespace octile {

struct PreparedModel {
  Model model;                 ///< As far as it can be without input shapes.
  bool is_for_engine = false;  ///< Otherwise it has no Q/DQ, and on the CPU runs whole in ONNX Runtime.
};

PreparedModel prepare_model(Model model, const Backend& backend, const EngineOptions& options);

/// The nodes that would run in ONNX Runtime at these shapes, and those that were folded into them. Compiles nothing.
compiler::Fallbacks find_fallbacks(const Model& prepared, const InputShapes& shapes, const Backend& backend,
                                   const EngineOptions& options);

/// What the contexts of one engine share. It compiles their schedules, one at a time.
class Builder {
 public:
  Builder(Model model, EngineOptions options, std::shared_ptr<Backend> backend, KernelChoices choices, int nesting);

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const EngineOptions& options() const { return options_; }
  [[nodiscard]] const std::shared_ptr<Backend>& backend() const { return backend_; }
  [[nodiscard]] KernelChoices kernel_choices() const;

  /// For these shapes, and for as many others as one compilation can serve. It must not outlive the builder.
  StageList build(const InputShapes& shapes);

 private:
  Stage fallback_stage(const Model& given);
  Stage late_stage(const Model& model);
  [[nodiscard]] bool has_fixed_shapes() const;
  Stage native_stage(const Graph& graph, compiler::PlacedProgram& placed);

  Model model_;
  Model prepared_;
  EngineOptions options_;
  std::shared_ptr<Backend> backend_;
  int nesting_;
  std::shared_ptr<const OrtSession> whole_model_;  ///< Only for a model without Q/DQ on the CPU.

  mutable std::mutex mutex_;
  KernelChoices choices_;
  compiler::WeightCache weights_;
  std::map<std::uint64_t, std::weak_ptr<const OrtSession>> fallbacks_;  ///< By the hash of their models.
  std::map<std::uint64_t, std::weak_ptr<const Session>> late_parts_;    ///< Likewise.
};

}  // namespace octile
