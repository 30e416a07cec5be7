#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "core/histogram.h"

namespace octile {

/// What statistics were gathered from. They may be reused only if all of it is unchanged.
struct StatisticsKey {
  std::uint64_t model = 0;
  std::uint64_t preprocessing = 0;
  std::uint64_t samples = 0;  ///< Covers their content as the model receives it, in any order.

  bool operator==(const StatisticsKey&) const = default;
};

/// The values that a float model's tensors took on the calibration samples.
struct Statistics {
  StatisticsKey key;
  std::map<std::string, Histogram> tensors;
};

/// The content of the file, which is also what processes send each other.
std::string statistics_bytes(const Statistics& statistics);
Statistics parse_statistics(std::string_view bytes, const std::string& source);

void save_statistics(const Statistics& statistics, const std::filesystem::path& path);
/// Throws if the file is missing, damaged or from a later release.
Statistics load_statistics(const std::filesystem::path& path);

/// Of the finite values.
std::uint64_t count_of(const Histogram& histogram);

}  // namespace octile
