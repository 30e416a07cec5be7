#pragma once

#include <cstdint>
#include <filesystem>

#include "pipeline/quantize/job.h"
#include "train/checkpoint.h"

namespace octile {

/// The checkpoint of a stage that learns, starting from `job.plan`. What it learns holds only on that Plan's grids, and
/// another release or device may choose others. So the file keeps the Plan, and a job that resumes takes it from there.
/// `key` and `data` cover what the stage depends on besides the job's model, samples and options.
train::Checkpoint open_checkpoint(QuantizeJob& job, const std::filesystem::path& path, std::uint64_t key,
                                  double interval_seconds = 30, std::uint64_t data = 0);

}  // namespace octile
