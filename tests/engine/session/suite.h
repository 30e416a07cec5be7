#pragma once

// Whole models on every device, against ONNX Runtime with its optimizations off.

#include <gtest/gtest.h>

#include <memory>
#include <ostream>
#include <string>

#include "engine/session.h"
#include "engine/session/mock_device.h"
#include "engine/session/networks.h"
#include "support/fixtures.h"

namespace octile::testing {

struct Device {
  std::string name;  ///< "cpu", "cuda" or "mock".
  std::string kernels = "auto";
  FloatPrecision precision = FloatPrecision::Auto;
};

std::ostream& operator<<(std::ostream& stream, const Device& device);

class OnDevice : public ::testing::TestWithParam<Device> {
 protected:
  /// Skips if the device cannot run here.
  void SetUp() override;

  [[nodiscard]] Session open(const Model& model, bool allow_fallback = false) const;
  /// The least SQNR that the device's float type explains; a rounding to 8 bits that tips over costs more.
  [[nodiscard]] double least_sqnr(const Model& model) const;
  /// Runs `model` on random data and expects the outputs of ONNX Runtime.
  void check(const Model& model, bool allow_fallback = false) const;

  [[nodiscard]] Backend& backend() const { return *backend_; }

 private:
  std::shared_ptr<Backend> backend_;
};

/// Random data for every input, with `dynamic` for each dynamic dimension.
TensorMap random_feed(const Model& model, std::int64_t dynamic = 1, std::uint32_t seed = 5);
TensorMap reference_outputs(const Model& model, const TensorMap& feed);
void expect_close(const TensorMap& expected, const TensorMap& actual, double least_sqnr);

/// A session on a MockDevice, for a look at what the compiler made.
struct Mocked {
  explicit Mocked(const Model& model, const EngineOptions& options = {.allow_fallback = false});

  /// Compiles for `random_feed` without computing.
  std::vector<LayerReport> layers();

  std::shared_ptr<MockDevice> device = std::make_shared<MockDevice>();
  Session session;
};

/// One line for each layer, for the message of a failed test.
std::string listing(const std::vector<LayerReport>& layers);
std::int64_t count_copies(const std::vector<LayerReport>& layers);

}  // namespace octile::testing
