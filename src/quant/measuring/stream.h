#pragma once

// A streaming model gets its own earlier outputs back, so its errors add up. Fed the float model's states, as in the
// samples, it would look better than it is.

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "quant/measuring/testbed.h"

namespace octile {

/// The samples that lead up to some that are to be measured, in order.
struct Stream {
  struct Step {
    std::int64_t position = 0;   ///< In `dataset`.
    bool continues = false;      ///< It takes its states from the step before, and not from its sample.
    std::int64_t measured = -1;  ///< Its number among those to be measured, if it is one.
  };

  Dataset dataset;
  std::map<std::string, std::string> states;  ///< For each input that is one, the output that it comes from.
  std::vector<Step> steps;
};

/// Nothing unless the samples after `positions` have as inputs what the float model gave for those, its `results`.
std::optional<Stream> find_stream(const Runnable& float_model, const Dataset& dataset,
                                  std::span<const std::int64_t> positions, std::span<const TensorMap> results);

/// Calls `visit` with the number and the outputs of each step that is to be measured.
void run_stream(const Stream& stream, const Runnable& model, const std::function<void(std::int64_t, TensorMap)>& visit);

}  // namespace octile
