#pragma once

#include <memory>

#include "engine/backend.h"
#include "engine/cuda/runtime/device.h"

namespace octile::cuda {

std::unique_ptr<DeviceHistogram> make_device_histogram(std::shared_ptr<Device> device);

}  // namespace octile::cuda
