#pragma once

// What Octile asks of the trainer, a child process that holds LibTorch. The trainer knows nothing of quantization: it
// lowers one scalar of a graph by changing some of its constants. `Trainer` documents the requests.

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "graph/graph.h"

namespace octile::train {

/// The trainer may have been built apart from the program.
constexpr std::int32_t kProtocolVersion = 1;
/// The trainer's end of the socket.
constexpr int kTrainerDescriptor = 3;

/// The domain of the operators that training adds to ONNX's:
///
/// - Snap(x, scale, [offset]; low, high): rounds x / scale + offset to a whole number from low to high, and undoes the
///   offset and the scale. The gradient passes straight through the rounding, also to the scale (LSQ).
/// - Mix(a, b): in a step, each element of either by chance; otherwise a.
/// - Decide(h, beta, weight): h, whose gradient gains that of the penalty weight * (1 - |2 h - 1|^beta).
/// - SquaredError(a, b): its mean.
/// - CrossEntropy(scores, labels; smoothing): its mean.
///
/// In a step, a BatchNormalization with the attribute "live" uses the batch's statistics and updates its own. An LSTM
/// or a GRU with "hidden_scale" rounds its state as the engine does.
constexpr const char* kTrainingDomain = "octile.train";

enum class Request : std::uint8_t { Open, Start, Run, Gradient, Update, Hold, Steps, State, Restore };
/// python/octile/trainer.py also sends MachineFailed.
enum class Reply : std::uint8_t { Done, BadInput, MachineFailed };

struct DeviceInfo {
  std::string name;
  bool is_gpu = false;
};

/// Constants that are learned at one rate.
struct ParameterGroup {
  std::vector<std::string> constants;
  bool uses_adam = true;  ///< With decoupled decay. Otherwise SGD with a momentum of 0.9, in Nesterov's form.
  float weight_decay = 0;
};

struct Task {
  Graph graph;  ///< Only its nodes and constants matter.
  std::string loss;
  std::vector<ParameterGroup> groups;
  std::vector<std::string> knobs;  ///< Scalars that the graph reads and each step sets.
};

struct Step {
  std::vector<float> rates;  ///< One for each group.
  std::vector<float> knobs;
  std::uint64_t seed = 0;  ///< Of what is left to chance.
  bool freezes_statistics = false;
};

/// Samples that run together.
struct Part {
  TensorMap feed;
  float share = 1;  ///< Of the step's loss.
};

// What of each passes over the wire.
template <typename T, typename Plain>
concept Is = std::is_same_v<std::remove_const_t<T>, Plain>;

auto fields(Is<Node> auto& x) { return std::tie(x.name, x.op, x.domain, x.inputs, x.outputs, x.attributes); }
auto fields(Is<Graph> auto& x) { return std::tie(x.nodes, x.constants); }
auto fields(Is<DeviceInfo> auto& x) { return std::tie(x.name, x.is_gpu); }
auto fields(Is<ParameterGroup> auto& x) { return std::tie(x.constants, x.uses_adam, x.weight_decay); }
auto fields(Is<Task> auto& x) { return std::tie(x.graph, x.loss, x.groups, x.knobs); }
auto fields(Is<Step> auto& x) { return std::tie(x.rates, x.knobs, x.seed, x.freezes_statistics); }
auto fields(Is<Part> auto& x) { return std::tie(x.feed, x.share); }

}  // namespace octile::train
