#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "octile/tensor.h"

namespace octile::testing {

/// A fresh folder that is removed with everything in it.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// The checkout.
std::filesystem::path source_folder();
/// Third-party models and data: $OCTILE_TEST_DATA, or ../shared/data. Tests skip if it does not exist.
std::filesystem::path external_data_folder();

/// The message of the octile::Error that `action` throws, or "(no error)".
std::string error_of(const std::function<void()>& action);
inline bool contains(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

/// Uniform in [low, high]; an integer type takes whole numbers.
Tensor random_tensor(DataType type, const Shape& shape, std::uint32_t seed, float low = -1.0F, float high = 1.0F);

/// 10 log10(signal power / error power). Infinite for equal tensors, and minus infinity if the shapes differ.
double sqnr_between(const Tensor& reference, const Tensor& actual);

}  // namespace octile::testing
