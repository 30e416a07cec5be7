#pragma once

#include <gtest/gtest.h>

#include <string>

#include "engine/devices.h"
#include "octile/engine.h"

namespace octile::testing {

/// A suite whose parameter is a device. It skips, with the reason, where that device does not work.
class OnEachDevice : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    try {
      open_backend(options());
    } catch (const Error& error) {
      if (GetParam() == "cpu") throw;
      GTEST_SKIP() << error.what();
    }
  }

  static EngineOptions options(bool allow_fallback = true) {
    return {.device = GetParam(), .threads = 1, .allow_fallback = allow_fallback};
  }
};

inline auto all_devices() { return ::testing::Values("cpu", "cuda"); }
inline std::string device_name(const ::testing::TestParamInfo<std::string>& test) { return test.param; }

}  // namespace octile::testing
