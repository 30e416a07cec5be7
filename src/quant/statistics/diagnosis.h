#pragma once

// What statistics say about the data and the model, in sentences for the user.

#include <string>
#include <vector>

#include "graph/graph.h"
#include "quant/plan.h"
#include "quant/statistics/statistics.h"

namespace octile {

/// The range of each float input, against which the user can check the preprocessing.
std::vector<std::string> describe_inputs(const Graph& graph, const Statistics& statistics);

/// Warns of NaN and infinities inside the model, naming the first node whose observed result has them.
std::vector<std::string> find_non_finite(const Graph& graph, const Statistics& statistics);

/// Names the quantized tensors in which a few channels take nearly all of the range.
std::vector<std::string> find_outlier_channels(const Plan& plan, const Statistics& statistics);

}  // namespace octile
