#pragma once

// Learned rounding of one block as a task for the trainer (Nagel et al., arXiv 2004.10568). Each weight is its lower
// level plus a fraction of a step, which the block's error pulls to where it does least harm and a growing penalty
// pushes to 0 or 1.

#include <map>
#include <string>
#include <vector>

#include "octile/refinement.h"
#include "quant/measuring/walk.h"
#include "quant/model/blocks.h"
#include "train/protocol.h"
#include "train/simulation.h"

namespace octile::train {

/// What the graph of a block reads and is compared with.
struct BlockData {
  CachedTensors rounded_inputs;
  CachedTensors exact_inputs;
  CachedTensors exact_results;
};

class BlockTask {
 public:
  /// `families` must outlive it. `settled` names those whose scales earlier blocks rely on.
  BlockTask(const Model& model, Block block, const Plan& plan, const GridFamilies& families,
            const std::set<std::string>& settled, Rounding method, const BlockData& data);

  [[nodiscard]] const Task& task() const { return task_; }
  /// What each sample feeds it.
  [[nodiscard]] const CachedTensors& feed() const { return feed_; }
  /// The tensors that are compared with the float model's, and their mean squared error.
  [[nodiscard]] const std::vector<std::string>& results() const { return results_; }
  [[nodiscard]] const std::string& error() const { return error_; }

  /// The parameters as they start, and as they would be for rounding to nearest.
  [[nodiscard]] TensorMap first_parameters() const;
  [[nodiscard]] TensorMap nearest_parameters() const;

  /// The rates and knobs of step `step` of `steps`. Rounding to nearest gave `first_error`.
  [[nodiscard]] Step schedule(std::int64_t step, std::int64_t steps, float first_error) const;

  /// The tensors whose values `adopt` needs.
  [[nodiscard]] std::vector<std::string> outcome() const;
  /// Writes the roundings, biases and scales into `plan`, and settles those scales.
  void adopt(const TensorMap& outcome, Plan& plan, std::set<std::string>& settled) const;

 private:
  struct SoftWeights {
    std::string node;
    int input = 1;
    std::string logits;  ///< The parameter.
    std::string lower;
    std::string rounds_up;
  };
  struct Bias {
    std::string node;
    int input = 2;
    std::string value;
  };

  void soften_weights(GraphEditor& editor, Node& node, const WeightPlan& grid);
  void loosen_bias(GraphEditor& editor, Node& holder, int input, std::int64_t channels);
  void add_loss(GraphEditor& editor, const Graph& part, const BlockData& data);

  const GridFamilies& families_;
  Task task_;
  CachedTensors feed_;
  std::vector<std::string> results_;
  std::string error_;
  std::vector<SoftWeights> weights_;
  std::vector<Bias> biases_;
  std::map<std::string, LearnedScale> scales_;
  std::int64_t weight_count_ = 0;
};

}  // namespace octile::train
