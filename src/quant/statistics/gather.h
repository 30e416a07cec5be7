#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/histogram.h"
#include "data/dataset.h"
#include "graph/graph.h"
#include "octile/engine.h"

namespace octile {

struct GatherOptions {
  EngineOptions engine;
  std::int64_t batch =
      0;  ///< On the GPU; 0 chooses. The CPU runs one sample on each thread, so that neither number matters.
  std::string pad_mask;
  std::string title = "Calibrating";
};

/// Runs `model` once on every sample and summarizes these tensors, in memory that does not grow with the samples.
/// Inputs of layers with weights, and sums, also get a range for each channel. `model.graph.specs` must be filled.
std::map<std::string, Histogram> gather_histograms(const Model& model, const std::vector<std::string>& tensors,
                                                   const Dataset& dataset, const GatherOptions& options);

/// The same, with the samples divided among the processes. All must call it, and all get what one alone would.
std::map<std::string, Histogram> gather_together(const Model& model, const std::vector<std::string>& tensors,
                                                 const Dataset& dataset, const GatherOptions& options);

}  // namespace octile
