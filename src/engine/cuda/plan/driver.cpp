#include "engine/cuda/plan/driver.h"

#include "core/error.h"

namespace octile::cuda {
namespace {

/// A build runs on every driver of its major version, but the older ones refuse attributes that came after them.
constexpr int kFirstWithEarlyStartInGraphs = 12030;
constexpr int kKnownToHaveCarveout = 12080;

std::string version_text(int version) { return formatted("{}.{}", version / 1000, version % 1000 / 10); }

}  // namespace

LaunchHints launch_hints(const Machine& machine) {
  if (!machine.overlaps) return {};
  return {machine.driver >= kFirstWithEarlyStartInGraphs, machine.driver >= kKnownToHaveCarveout};
}

std::string old_driver_advice(int driver, int toolkit) {
  const int major = toolkit / 1000;
  const std::string needed = major == 12   ? "driver 525 or later"
                             : major == 13 ? "driver 580 or later"
                                           : formatted("a driver for CUDA {}", major);
  return formatted("Its driver supports CUDA {}, and Octile was built with CUDA {}. Install NVIDIA's {}{}.",
                   version_text(driver), version_text(toolkit), needed,
                   driver >= 12000 ? ", or build Octile with a toolkit of the driver's major version" : "");
}

}  // namespace octile::cuda
