#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "pipeline/quantize/request.h"
#include "quant/measuring/references.h"
#include "quant/statistics/gather.h"
#include "quant/statistics/sample_sets.h"

namespace octile {

/// The samples of the final check. Nothing is chosen on them, unless there are too few to keep any out.
struct Examination {
  References references;
  std::int64_t samples = 0;  ///< Without padded copies.
  std::string kind;          ///< As in `QuantizeResult::checked_on`.
};

/// The float model and the samples, ready to be measured with.
struct Workbench {
  Model original;    ///< As it was read.
  Model model;       ///< Cut and simplified: what the Plan refers to.
  Model measurable;  ///< The part of it that can be run and compared.
  std::uint64_t model_hash = 0;
  std::vector<std::string> fed_defaults;  ///< As in the Plan.
  Target target;
  Choices choices;  ///< The user's, with the rules applied.

  Testbed testbed;
  GatherOptions gather;
  std::int64_t thoroughness = 1;      ///< Multiplies the number of samples that each step measures on.
  std::optional<SampleSets> samples;  ///< None for a Plan or a cache without data.
  std::optional<Dataset> evaluation;
  References judging;
  Examination examination;
  Remarks remarks;
};

/// The first of the fitting samples: up to `count`, times the thoroughness.
Dataset first_samples(const Workbench& bench, std::int64_t count);
/// The same as batches. If the samples differ in size, they also come padded.
std::vector<Batch> first_batches(const Workbench& bench, std::int64_t count);

}  // namespace octile
