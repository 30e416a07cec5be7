#pragma once

#include <cstdint>
#include <vector>

#include "data/batches.h"
#include "data/inputs.h"
#include "engine/session.h"

namespace octile {

/// Runs batches through a session in order, carrying its states from each to the next.
class BatchRunner {
 public:
  /// `fed` are the inputs that the batches are made for. They match the session's by name, or else by position.
  BatchRunner(Session& session, const std::vector<TensorSpec>& fed, const DataOptions& options);

  /// The outputs for each real sample. One that has no batch axis goes whole to the first sample. The batch is
  /// regrouped if the model fixes another size.
  std::vector<TensorMap> run(const Batch& batch);
  /// What the states' inputs get in the next run; empty before the first.
  [[nodiscard]] const TensorMap& states() const { return states_; }

 private:
  std::vector<TensorMap> run_once(const Batch& batch);

  Session& session_;
  std::vector<TensorSpec> inputs_;  ///< The session's, under the names that the batches use.
  std::vector<StateLink> links_;
  TensorMap states_;
};

/// For each of `wanted`, the name of its counterpart in `offered`: its own if all are there, else the one at the same
/// position. Empty if neither works.
std::vector<std::string> counterparts(const std::vector<TensorSpec>& wanted, const std::vector<TensorSpec>& offered);

/// The batch size for a job over `dataset`: what was `requested` (0 chooses by device) as far as the model allows.
std::int64_t choose_batch(Session& session, const Dataset& dataset, const DataOptions& options, std::int64_t requested);

}  // namespace octile
