#pragma once

// Finds each attention of a decoder, and says it in the terms of the engine's CachedAttention.

#include <string>
#include <vector>

#include "generation/probe.h"

namespace octile {

struct AttentionSite {
  std::string node;  ///< The product of weights and values, or the fused operator.
  /// Before their rotation, if the site has one. The keys and values are the new ones, batch x heads x tokens x depth,
  /// and the queries may have their first two axes joined. A fused operator's are its own inputs, and not given here.
  std::string queries, keys, values;
  std::int64_t heads = 0;
  std::int64_t cached_heads = 0;
  std::int64_t depth = 0;
  bool reads_source = false;  ///< Its keys and values are the encoder's.
  float scale = 1;
  float cap = 0;
  std::int64_t window = 0;
  Tensor biases;
  /// The tensors with a row for each token, in which each half has the same angles; or else a finished table, or none.
  std::string cosines, sines;
  Tensor rotation;
  bool interleaved = false;
};

/// Throws for one that the engine's form cannot express.
std::vector<AttentionSite> find_attention_sites(const Model& decoder, const Probes& probes);

/// A CacheForm's table: so many rows and angles from each of two matrices.
Tensor rotation_table(const Tensor& cosines, const Tensor& sines, std::int64_t rows, std::int64_t angles);

}  // namespace octile
