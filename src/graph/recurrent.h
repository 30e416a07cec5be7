#pragma once

// What the quantizer and the engine agree on about recurrent layers.

#include <optional>
#include <set>
#include <string>

#include "graph/graph.h"

namespace octile {

/// The positions of a recurrent layer's inputs. The first is the sequence.
struct RecurrentInput {
  static constexpr int kWeights = 1;
  static constexpr int kRecurrentWeights = 2;
  static constexpr int kBiases = 3;
  static constexpr int kLengths = 4;
  static constexpr int kFirstHidden = 5;
  static constexpr int kFirstCell = 6;
  static constexpr int kPeepholes = 7;
};

/// Whether it is an LSTM, a GRU or an RNN.
bool is_recurrent(const Node& node);

/// Why a recurrent layer is not one of the two cells that run in INT8, or "".
std::string why_not_standard_cell(const Node& node);

/// The inputs that reach a recurrent layer with their first two axes as its time and its batch.
std::set<std::string> time_major_inputs(const Graph& graph);

/// The hidden state meets the recurrent weights inside the node, where no QuantizeLinear can stand. So the step of its
/// INT8 grid is in the model's metadata, under the name of the node, which no pass changes.
void set_hidden_scale(Model& model, const std::string& node, float scale);
/// Nothing if the model gives none. Throws if it gives something that is not a scale, or is from a later release.
std::optional<float> find_hidden_scale(const Model& model, const std::string& node);

}  // namespace octile
