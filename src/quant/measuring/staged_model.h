#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/metrics.h"
#include "quant/measuring/testbed.h"

namespace octile {

/// A model cut into consecutive stages, so that the effect of changing one tensor costs only the stages that it
/// reaches. Several threads may use it at once.
class StagedModel {
 public:
  /// Ends a stage after the producer of each of `tensors`, unless a value of unknown type would have to cross the cut.
  /// `model.graph.specs` must be filled. The testbed's pinned tensors keep their values in a `rerun`, which is
  /// quicker if it is prepared for with `reruns`.
  StagedModel(const Model& model, const std::set<std::string>& tensors, const Testbed& testbed, bool reruns);

  /// Whether `run` returns the tensor and `rerun` can change it.
  [[nodiscard]] bool exposes(const std::string& tensor) const { return exposed_.contains(tensor); }

  /// The feed, the outputs, and every tensor that passes from one stage to another.
  [[nodiscard]] TensorMap run(const TensorMap& feed) const;
  /// What the outputs become if `edits` take the place of some of the `values` that `run` returned. Where earlier edits
  /// have moved a tensor already, its own edit adds to that.
  [[nodiscard]] TensorMap rerun(const TensorMap& values, const TensorMap& edits) const;

  /// Calls `work(batch, what run returned for it, number)` for each number below `count`, on the testbed's threads.
  void for_each_probe(const std::string& title, std::span<const Batch> batches, std::size_t count,
                      const std::function<void(std::size_t, const TensorMap&, std::size_t)>& work) const;

 private:
  struct Stage {
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
    std::vector<std::string> spent;  ///< The inputs that nothing needs after it.
    Runnable on_host;
    std::unique_ptr<Session> on_gpu;  ///< In its place.
    int end = 0;                      ///< The position after its last node.
  };
  /// Several stages in one, which runs faster where none of them is edited.
  struct Stride {
    Stage whole;
    std::size_t end = 0;  ///< The number after that of its last stage.
  };

  static Stage open_stage(const Model& part, const Testbed& testbed);
  void join_stages(const Model& model, const Testbed& testbed);
  /// Holds the GPU, whose stages keep their results there.
  [[nodiscard]] std::unique_lock<std::mutex> take_turn() const;
  static void run_stage(const Stage& stage, Relay& relay);

  int threads_;
  TensorMap constant_outputs_;
  std::vector<std::string> inputs_;
  std::set<std::string> outputs_;
  std::vector<Stage> stages_;
  std::map<std::size_t, Stride> strides_;  ///< By the number of their first stage.
  std::set<std::string> exposed_;
  std::set<std::string> pinned_;
  std::unique_ptr<std::mutex> gpu_;
};

/// How many neighbours among so many `places` of `graph` share one `rerun`: 1 for up to `most_alone` places in four
/// times as many nodes. Beyond that the reruns get fewer as each gets longer, or their cost would grow with the square
/// of the model's size.
std::size_t places_per_rerun(const Graph& graph, std::size_t places, std::size_t most_alone);

/// How the effect of one rerun divides among its places: by the noise over the signal of each one's own result.
std::vector<double> shares_of_effect(std::span<const Similarity> own);

}  // namespace octile
