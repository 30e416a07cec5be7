#pragma once

// Finds, for each quantized layer of a Q/DQ model, the same layer in the float model.

#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "quant/plan/grids.h"

namespace octile {

struct PairedLayer {
  struct Input {
    std::string own;                ///< Its name in `twin`,
    std::string reference;          ///< and in the float model.
    std::optional<QuantGrid> grid;  ///< If the layer reads it quantized.
    Range limits;                   ///< What it is clamped to: the ends of the grid, or less under 8 bits.
    bool per_token = false;         ///< It has no `grid`, but one for each token.
  };
  struct Result {
    std::string own;
    std::string reference;
    std::string quantized;  ///< Its name in the quantized model.
  };

  std::string name;  ///< In the float model.
  std::string op;
  Model twin;  ///< The layer alone, in float, with the values of its quantized weights.
  std::vector<Input> inputs;
  std::vector<Result> results;
  bool has_4_bits = false;  ///< Its weights, in blocks.
};

struct PairedModels {
  Model reference;
  Model quantized;
  std::vector<PairedLayer> layers;  ///< In graph order.
  std::vector<std::string> notes;
};

/// A float model as a quantizer may have seen it, with its specs filled.
struct FloatForm {
  Model model;
  bool certain = false;  ///< It is known to be that, so weights count as the same however far they were moved.
};

/// Pairs with the form that fits best. If none does, because weights were rescaled or trained or the graph was
/// rewritten, the reference is the quantized model without its activations' Q/DQ pairs, and a note says so.
/// Throws if no layer is quantized.
PairedModels pair_layers(const std::vector<FloatForm>& forms, Model quantized);

}  // namespace octile
