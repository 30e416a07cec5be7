#pragma once

// The one suite that every back end and kernel set must pass.

#include <gtest/gtest.h>

#include <ostream>
#include <string>

#include "engine/kernels/test_program.h"

namespace octile::testing {

/// `kernels` may also be "algorithms" or "modelled", which stand for several CPU back ends.
struct Target {
  std::string device;
  std::string kernels;
  int threads = 1;
};

std::ostream& operator<<(std::ostream& stream, const Target& target);

class Kernels : public ::testing::TestWithParam<Target> {
 protected:
  /// Skips if the target cannot run here.
  void SetUp() override;
  /// Marks the test as skipped if the back end refused one of its programs.
  void TearDown() override;

  /// Expects the oracle's result from `program`, unless it has a step that a back end may refuse and this one does.
  void check(const std::string& name, const TestProgram& program);

  [[nodiscard]] bool multiplies(DataType levels) const { return backends_->front()->multiplies(levels); }

 private:
  const BackendList* backends_ = nullptr;
  std::string refusals_;
};

inline const Form kU8{.type = DataType::UInt8};
inline const Form kS8{.type = DataType::Int8};
inline const Form kShiftedU8{.type = DataType::UInt8, .zero_point = 119, .scale = 0.0213377F};
inline const Form kShiftedS8{.type = DataType::Int8, .zero_point = -37, .scale = 0.0171717F};
inline const Form kF8{.type = DataType::Float8E4M3, .scale = 0.0119371F};
inline const Form kF16{.type = DataType::Float16};
inline const Form kF32{.type = DataType::Float32};

/// "uint8 zero 119 pitch 48 offset 3".
std::string describe(const Form& form);

/// One of each kind but PRelu. Log and Sqrt come last, because they need positive inputs.
std::vector<Activation> sample_activations();
Activation relu();

/// Rows or columns that a window yields when `far_pad` follows the input.
std::int64_t window_outputs(const Window& window, int axis, std::int64_t length, int far_pad);
/// A square window with the padding that keeps the size at stride 1.
Window square(int kernel, int stride = 1, int dilation = 1);

}  // namespace octile::testing
