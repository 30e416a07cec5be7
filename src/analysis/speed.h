#pragma once

// Timing a quantized model against its float form.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "engine/session.h"

namespace octile {

/// One way to run a float model.
struct FloatEngine {
  std::string name;
  std::string flags;  ///< Those of the command line that choose it.
  Session session;
};

/// On a CPU, ONNX Runtime and, if they cover the model, Octile's own kernels. On a GPU, FP32 and FP16, unless the
/// options name one. The last is the one whose kernels a float layer of a quantized model would use.
std::vector<FloatEngine> open_float_engines(const Model& model, const EngineOptions& options, const TensorMap& feed);

/// Milliseconds for one run of each. They take turns, and each keeps its best round, so that a busy moment of the
/// machine favours none.
std::vector<double> race(const std::vector<Session*>& sessions, const TensorMap& feed);

/// Shares all the kernels' time among `layers`. A kernel that only quantizes counts for the layer after it, and any
/// other kernel without one of them for the layer before it.
std::map<std::string, double> time_by_layer(const std::vector<LayerReport>& kernels,
                                            const std::set<std::string>& layers);

double total_ms(const std::vector<LayerReport>& kernels);
/// The time of the kernels that only change a tensor's type, grid or layout.
double conversion_ms(const std::vector<LayerReport>& kernels);

}  // namespace octile
