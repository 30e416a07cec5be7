#pragma once

// What `train` and `compare` found, in its printed forms.

#include <filesystem>
#include <string>

#include "octile/train.h"
#include "pipeline/commands/compare.h"

namespace octile::cli {

struct TrainReport {
  std::filesystem::path file;
  TrainResult result;
};

std::string as_text(const TrainReport& report);
std::string as_text(const CompareResult& result);
std::string as_markdown(const CompareResult& result);

std::string as_json(const TrainReport& report);
std::string as_json(const CompareResult& result);

}  // namespace octile::cli
