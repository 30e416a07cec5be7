#pragma once

#include <functional>

#include "train/protocol.h"
#include "train/torch/interpreter.h"

namespace octile::train {

/// One task: the other side of `Trainer`, which documents the methods.
class Learner {
 public:
  Learner(const Task& task, at::Device device);

  TensorMap run(const TensorMap& feed, const std::vector<std::string>& tensors);
  /// Returns the loss, after all gradients if `flat`.
  Tensor gradient(const std::vector<Part>& parts, const Step& step, bool flat);
  /// Takes what `gradient` returned, or a sum of such.
  void update(const Tensor& values);
  bool hold(const TensorMap& sample, std::int64_t index, std::int64_t count);
  float steps(const Tensor& rows, const std::vector<Step>& steps);
  TensorMap state();
  void restore(const TensorMap& state);

 private:
  struct Group {
    ParameterGroup settings;
    std::vector<at::Tensor> parameters;
    std::vector<at::Tensor> momenta;
    std::vector<at::Tensor> squares;  ///< Only for Adam.
  };

  [[nodiscard]] Values on_device(const TensorMap& feed) const;
  /// Adds to the gradients, and returns the loss.
  at::Tensor differentiate(Values feed, Pass pass);
  /// Zeros for a parameter that the loss does not depend on.
  static std::vector<at::Tensor> gradients_of(Group& group);
  void apply_gradients();
  void step_on_held_samples();

  at::Device device_;
  std::string loss_name_;
  std::vector<std::string> knob_names_;
  Interpreter interpreter_;
  std::vector<Group> groups_;
  Values state_;
  Values held_;

  // A captured step reads and writes these in place.
  at::Tensor controls_;  ///< The rates, then the knobs.
  at::Tensor rows_;
  at::Tensor step_count_;
  at::Tensor loss_;
  std::function<void()> captured_;
  std::int64_t held_steps_ = 0;
};

}  // namespace octile::train
