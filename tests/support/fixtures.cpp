#include "support/fixtures.h"

#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <limits>
#include <random>

#include "core/error.h"
#include "core/tensors.h"

namespace octile::testing {

ScratchFolder::ScratchFolder() {
  std::string pattern = (std::filesystem::temp_directory_path() / "octile-test-XXXXXX").string();
  if (::mkdtemp(pattern.data()) == nullptr) fail_machine("Cannot make the folder '{}'.", pattern);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path source_folder() { return OCTILE_SOURCE_DIR; }

std::filesystem::path external_data_folder() {
  const char* chosen = std::getenv("OCTILE_TEST_DATA");
  return chosen ? std::filesystem::path(chosen) : source_folder().parent_path() / "shared" / "data";
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

Tensor random_tensor(DataType type, const Shape& shape, std::uint32_t seed, float low, float high) {
  std::mt19937 generator(seed);
  const bool whole = !is_float(type);
  std::uniform_real_distribution<float> distribution(low, whole ? high + 1 : high);
  Tensor tensor(DataType::Float32, shape);
  for (float& value : tensor.values<float>()) {
    value = distribution(generator);
    if (whole) value = std::fmin(std::floor(value), high);
  }
  return cast(tensor, type);
}

double sqnr_between(const Tensor& reference, const Tensor& actual) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (reference.shape() != actual.shape()) return -kInfinity;
  const std::vector<float> expected = to_floats(reference);
  const std::vector<float> got = to_floats(actual);
  double signal = 0;
  double noise = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    signal += std::pow(expected[i], 2.0);
    noise += std::pow(static_cast<double>(expected[i]) - got[i], 2.0);
  }
  return noise == 0 ? kInfinity : 10 * std::log10(signal / noise);
}

}  // namespace octile::testing
