#pragma once

// A decoder as its exporter wrote it: what its inputs are for, and the same graph with fewer of them.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "graph/graph.h"

namespace octile {

struct DecoderInputs {
  TensorSpec tokens;
  std::optional<TensorSpec> source;  ///< The encoder's result.
  std::vector<TensorSpec> caches;
  std::vector<TensorSpec> others;  ///< Masks, positions and switches, which follow from the sizes of the rest.
};

/// Whether it takes token ids and returns a cache.
bool is_decoder(const Graph& graph);
/// Throws unless it is one, and every input is understood.
DecoderInputs read_decoder_inputs(const Model& model);

inline bool is_fused_attention(const Node& node) {
  return node.op == "GroupQueryAttention" && node.domain == "com.microsoft";
}

/// In FP32, and of a merged export the one branch that can do all. Fused attention reads no cache. Constants keep their
/// names, and the logits are the first output.
Model one_branch(Model decoder);
/// Computes the `others` for sequences without padding, of which so many tokens are in the caches.
Model with_past_length(Model decoder, std::int64_t past);
/// For whole sequences: its inputs are the tokens and the source, and its outputs stay.
Model without_past(Model decoder);

/// In FP32, and with the source as its only input: its masks hide nothing.
Model plain_encoder(Model encoder);

/// `cause` completes "Cannot generate with 'FILE': ".
[[noreturn]] void fail_generation(const Model& model, const std::string& cause);

}  // namespace octile
