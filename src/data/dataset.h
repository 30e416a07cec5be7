#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "octile/data.h"
#include "octile/tensor.h"

namespace octile {

struct Sample {
  std::string name;  ///< For messages: a file, or a file and a row.
  TensorMap feed;    ///< Every model input, in the model's type, with a batch dimension of 1 where it has one.
  std::vector<std::int64_t> labels;  ///< None, or one for each row of the feed.
};

/// Samples that are read on demand, so memory does not grow with their number.
struct Dataset {
  std::string source;
  std::int64_t size = 0;                     ///< At least 1.
  std::function<Sample(std::int64_t)> read;  ///< Thread-safe. Rejects a bad sample (shape, NaN) by name.
  /// The preprocessing in use, to be merged into a written model's metadata so that later commands reuse it.
  std::map<std::string, std::string> metadata;
  std::int64_t class_folders = 0;  ///< If labels are the positions of sub-folders in sorted order: their number.
};

/// Opens any of the forms in docs/data.md for a model with these inputs and metadata. The inputs named in
/// `options.states` are zeros unless the data has them.
Dataset open_dataset(const DataOptions& options, const std::vector<TensorSpec>& inputs,
                     const std::map<std::string, std::string>& model_metadata);

}  // namespace octile
