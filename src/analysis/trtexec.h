#pragma once

// What TensorRT's trtexec writes about an engine, in the terms of `inspect`.

#include <filesystem>
#include <vector>

#include "engine/session.h"

namespace octile {

struct TrtexecEngine {
  std::vector<LayerReport> layers;
  bool detailed = false;  ///< Whether the files give more than names: the engine was built with detailed verbosity.
  bool timed = false;
};

/// Reads the file of --exportLayerInfo, that of --exportProfile, or both in either order. Throws if a file is neither,
/// or if the two are of different engines.
TrtexecEngine read_trtexec(const std::vector<std::filesystem::path>& files);

}  // namespace octile
