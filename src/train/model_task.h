#pragma once

// Training a whole model, in float or as a Plan quantizes it, as a task for the trainer.

#include <map>
#include <string>
#include <vector>

#include "octile/train.h"
#include "train/parameters.h"
#include "train/protocol.h"
#include "train/simulation.h"

namespace octile::train {

struct ModelTaskOptions {
  TrainingRecipe recipe;             ///< With nothing left to choose.
  std::vector<std::string> outputs;  ///< The first is classified; distillation follows them all.
  bool keeps_zeros = false;          ///< Pruned weights stay zero.
};

class ModelTask {
 public:
  /// `model` is float and equalized, and is also the teacher. `plan` is empty for training in float.
  ModelTask(const Model& model, const Plan& plan, const ModelTaskOptions& options);

  [[nodiscard]] const Task& task() const { return task_; }
  [[nodiscard]] bool is_quantized() const { return !families_.empty(); }
  [[nodiscard]] const std::string& scores() const { return scores_; }
  /// The input for the labels, which distillation does not read.
  [[nodiscard]] const std::string& labels() const { return labels_; }
  /// The rate of each group when the schedule is at `factor`.
  [[nodiscard]] std::vector<float> rates(double factor) const;

  /// The tensors whose values `adopt` needs.
  [[nodiscard]] std::vector<std::string> outcome() const;
  /// Writes every parameter and scale into `plan`.
  void adopt(const TensorMap& outcome, Plan& plan) const;

 private:
  struct Learned {
    std::string node;
    int input = 0;
    std::string value;
    std::string scales;  ///< Empty unless it is quantized.
  };

  void add_parameter(GraphEditor& editor, Node& node, const Parameter& parameter, const Plan& plan);
  std::string add_distillation(GraphEditor& editor, const Model& teacher) const;

  ModelTaskOptions options_;
  GridFamilies families_;
  Task task_;
  std::string scores_;
  std::string labels_;
  std::vector<Learned> learned_;
  std::map<std::string, LearnedScale> scales_;
};

}  // namespace octile::train
