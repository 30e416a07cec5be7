#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "octile/data.h"
#include "octile/tensor.h"

namespace octile {

/// Made-up inputs for timing, of the sizes that the options or the model's recorded preprocessing give. It warns
/// where it has to guess a size. Floats and bytes are random; wider integers are 1, which any index or mask accepts.
/// A `batch` of 0 takes the batch from the shapes, or 1.
TensorMap random_feed(const DataOptions& options, const std::vector<TensorSpec>& inputs,
                      const std::map<std::string, std::string>& model_metadata, std::int64_t batch);

}  // namespace octile
