#pragma once

// What every job that writes checks before it starts.

#include <filesystem>
#include <vector>

#include "octile/data.h"
#include "octile/engine.h"

namespace octile {

/// All that a job reads. Empty paths do not count.
struct JobInputs {
  std::filesystem::path model;               ///< With its external data.
  EngineOptions engine;                      ///< For its operator libraries.
  std::vector<DataOptions> data;             ///< With their labels, and the samples that they hold or name.
  std::vector<std::filesystem::path> files;  ///< Any others.
};

/// Fails if an output is one of the inputs under whatever name, would count among their samples, has the place of
/// another output, or cannot be written. Of several processes only the first checks, as only it writes.
void check_outputs(const std::vector<std::filesystem::path>& outputs, const JobInputs& inputs);

/// `model`, and the file that gets its weights if they are too large for it.
std::vector<std::filesystem::path> with_external_data(const std::filesystem::path& model);

}  // namespace octile
