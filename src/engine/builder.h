#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "engine/compiler/compiler.h"
#include "engine/runner.h"

namespace octile {

using InputShapes = std::map<std::string, Shape>;

/// What the contexts of one engine share. It compiles their schedules, one at a time.
class Builder {
 public:
  Builder(Model model, EngineOptions options, std::shared_ptr<Backend> backend, KernelChoices choices);

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const EngineOptions& options() const { return options_; }
  [[nodiscard]] const std::shared_ptr<Backend>& backend() const { return backend_; }
  [[nodiscard]] KernelChoices kernel_choices() const;

  /// False if one schedule serves all shapes.
  [[nodiscard]] bool depends_on_shapes() const { return simplified_.has_value(); }
  Schedule build(const InputShapes& shapes);

 private:
  std::shared_ptr<const OrtSession> open_fallback(Model model);
  [[nodiscard]] bool has_fixed_shapes() const;
  Stage native_stage(Model model, const compiler::PlacedProgram& placed);

  Model model_;
  EngineOptions options_;
  std::shared_ptr<Backend> backend_;
  std::optional<Model> simplified_;                ///< Nothing for a float model on the CPU.
  std::shared_ptr<const OrtSession> whole_model_;  ///< Only for such a model.

  mutable std::mutex mutex_;
  KernelChoices choices_;
  compiler::WeightCache weights_;
  std::map<std::uint64_t, std::weak_ptr<const OrtSession>> fallbacks_;  ///< By the hash of their models.
};

}  // namespace octile
