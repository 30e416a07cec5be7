#pragma once

#include <functional>
#include <map>
#include <memory>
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
  using Edits = std::map<std::string, std::function<Tensor(const Tensor&)>>;

  /// Ends a stage after the producer of each of `tensors`, unless a value of unknown type would have to cross the cut.
  /// `model.graph.specs` must be filled. The testbed's pinned tensors keep their values in a `rerun`.
  StagedModel(const Model& model, const std::set<std::string>& tensors, const Testbed& testbed);

  /// Whether `run` returns the tensor and `rerun` can change it.
  [[nodiscard]] bool exposes(const std::string& tensor) const { return exposed_.contains(tensor); }

  /// The feed, the outputs, and every tensor that passes from one stage to another.
  [[nodiscard]] TensorMap run(const TensorMap& feed) const;
  /// What `values`, which `run` returned, become if the edited tensors are replaced as they arise.
  [[nodiscard]] TensorMap rerun(TensorMap values, const Edits& edits) const;

 private:
  struct Stage {
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
    std::unique_ptr<OrtSession> session;
  };

  TensorMap constant_outputs_;
  std::vector<std::string> inputs_;
  std::vector<Stage> stages_;
  std::set<std::string> exposed_;
  std::set<std::string> pinned_;
};

/// An edit that turns `exact` into `changed`. If earlier edits have moved the tensor, it adds the difference.
std::function<Tensor(const Tensor&)> change_between(const Tensor& exact, const Tensor& changed);

/// How many neighbours among so many `places` of `graph` share one `rerun`: 1 for up to 512 places in 2048 nodes.
/// Beyond that the reruns get fewer as each gets longer, or their cost would grow with the square of the model's size.
std::size_t places_per_rerun(const Graph& graph, std::size_t places);

/// How the effect of one rerun divides among its places: by the noise over the signal of each one's own result.
std::vector<double> shares_of_effect(std::span<const Similarity> own);

}  // namespace octile
