#pragma once

// The samples of a decoder that is quantized from token ids, or from what its encoder takes.

#include <vector>

#include "generation/export.h"
#include "pipeline/quantize/request.h"

namespace octile {

struct DecoderSamples {
  std::int64_t count = 0;  ///< All that were read.
  /// With an encoder, only their sources.
  std::vector<Prompt> fitting;
  std::vector<Prompt> checking;
  std::string checked_on;
};

/// Whether `model` is a decoder that Octile must feed itself. One whose samples have its caches is like any other
/// model.
bool runs_own_steps(const Request& request, const Model& model);

DecoderSamples read_decoder_samples(const Request& request, const Export& model);

}  // namespace octile
