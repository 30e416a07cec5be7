#pragma once

// Whether an output with a row of numbers for each sample scores classes. A waveform, an embedding and a regression
// have that shape too, and the place of their largest value means nothing.

#include <cstdint>
#include <string>

#include "graph/graph.h"

namespace octile {

enum class ScoresClasses : std::uint8_t { No, Perhaps, Yes };

/// Judges by the output's name and by the nodes that compute its `classes` values.
ScoresClasses scores_classes(const Model& model, const std::string& output, std::int64_t classes);

/// Whether its name, or a normalization at its end, says that the output's rows are compared by their directions.
bool is_embedding(const Model& model, const std::string& output);

}  // namespace octile
