// The file is a magic line, then unsigned LEB128 numbers (floats by their bits), then the XXH3 of all that in 8 bytes.

#include "quant/statistics/statistics.h"

#include <bit>
#include <cmath>
#include <numeric>
#include <string_view>

#include "core/error.h"
#include "core/files.h"
#include "core/hash.h"

namespace octile {
namespace {

constexpr std::string_view kMagic = "octile statistics\n";
constexpr std::uint64_t kStatisticsVersion = 1;
constexpr std::size_t kChecksumBytes = 8;

std::string checksum_of(std::string_view bytes) {
  std::string checksum;
  for (std::uint64_t hash = hash_text(bytes); checksum.size() < kChecksumBytes; hash >>= 8U) {
    checksum += static_cast<char>(hash & 0xFFU);
  }
  return checksum;
}

void put(std::string& bytes, std::uint64_t number) {
  for (; number >= 0x80; number >>= 7U) bytes += static_cast<char>((number & 0x7FU) | 0x80U);
  bytes += static_cast<char>(number);
}

void put_range(std::string& bytes, float low, float high) {
  put(bytes, std::bit_cast<std::uint32_t>(low));
  put(bytes, std::bit_cast<std::uint32_t>(high));
}

void put_histogram(std::string& bytes, const Histogram& histogram) {
  put(bytes, histogram.zeros);
  put(bytes, histogram.non_finite);
  put_range(bytes, histogram.min, histogram.max);
  put(bytes, histogram.channel_min.size());
  for (std::size_t i = 0; i < histogram.channel_min.size(); ++i) {
    put_range(bytes, histogram.channel_min[i], histogram.channel_max[i]);
  }
  put(bytes, histogram.pages.size());
  for (const auto& [key, page] : histogram.pages) {
    put(bytes, key);
    for (const std::uint64_t count : page) put(bytes, count);
  }
}

class StatisticsReader {
 public:
  StatisticsReader(std::string_view bytes, std::string file) : rest_(bytes), file_(std::move(file)) {}

  void require(bool holds) const {
    if (!holds) fail_input("Cannot read the statistics '{}': the file is cut short or damaged. Delete it.", file_);
  }

  std::string_view text(std::uint64_t size) {
    require(size <= rest_.size());
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::uint64_t number() {
    std::uint64_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
      require(shift < 64);
      const auto byte = static_cast<std::uint8_t>(text(1)[0]);
      value |= std::uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
  }

  float real() { return std::bit_cast<float>(static_cast<std::uint32_t>(number())); }

  Histogram histogram() {
    Histogram read{.zeros = number(), .non_finite = number(), .min = real(), .max = real()};
    for (std::uint64_t channels = number(); channels > 0; --channels) {
      read.channel_min.push_back(real());
      read.channel_max.push_back(real());
    }
    for (std::uint64_t pages = number(); pages > 0; --pages) {
      const std::uint64_t key = number();
      require(key < 512 && key % 256 != 255 && std::isfinite(read.min) && std::isfinite(read.max));
      require(read.min <= read.max);
      // The calibrators rely on every value lying within the extremes.
      const float largest = key < 256 ? read.max : -read.min;
      auto bin = static_cast<std::uint32_t>(key % 256 * Histogram::kBinsPerPage);
      for (std::uint64_t& count : read.pages[static_cast<int>(key)]) {
        count = number();
        require(count == 0 || (largest > 0 && std::bit_cast<float>(bin << Histogram::kBinShift) <= largest));
        ++bin;
      }
    }
    return read;
  }

 private:
  std::string_view rest_;
  std::string file_;
};

}  // namespace

std::string statistics_bytes(const Statistics& statistics) {
  std::string bytes(kMagic);
  const StatisticsKey& key = statistics.key;
  for (const std::uint64_t number : {kStatisticsVersion, key.model, key.preprocessing, key.samples}) put(bytes, number);
  put(bytes, statistics.tensors.size());
  for (const auto& [name, histogram] : statistics.tensors) {
    put(bytes, name.size());
    bytes += name;
    put_histogram(bytes, histogram);
  }
  return bytes + checksum_of(bytes);
}

Statistics parse_statistics(std::string_view bytes, const std::string& source) {
  if (!kMagic.starts_with(bytes.substr(0, kMagic.size()))) {
    fail_input("Cannot read the statistics '{}': it is another kind of file. Name another with --statistics.", source);
  }
  StatisticsReader reader(bytes, source);
  reader.text(kMagic.size());
  if (const std::uint64_t version = reader.number(); version != kStatisticsVersion) {
    fail_input(
        "Cannot read the statistics '{}': their version is {} and this release reads {}. Upgrade Octile, or delete the "
        "file.",
        source, version, kStatisticsVersion);
  }
  reader.require(bytes.ends_with(checksum_of(bytes.substr(0, bytes.size() - kChecksumBytes))));

  Statistics statistics{.key = {reader.number(), reader.number(), reader.number()}};
  for (std::uint64_t tensors = reader.number(); tensors > 0; --tensors) {
    const std::string name(reader.text(reader.number()));
    statistics.tensors[name] = reader.histogram();
  }
  return statistics;
}

void save_statistics(const Statistics& statistics, const std::filesystem::path& path) {
  write_file(path, statistics_bytes(statistics));
}

Statistics load_statistics(const std::filesystem::path& path) {
  return parse_statistics(map_file(path, "statistics").text(), path.string());
}

std::uint64_t count_of(const Histogram& histogram) {
  std::uint64_t count = histogram.zeros;
  for (const auto& [exponent, page] : histogram.pages) count = std::accumulate(page.begin(), page.end(), count);
  return count;
}

}  // namespace octile
