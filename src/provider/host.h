#pragma once

// What every call from the host's ONNX Runtime needs.

#include <functional>
#include <string>

#include "engine/ort/runtime.h"

namespace octile::provider {

constexpr const char* kVendor = "Octile";
constexpr std::uint32_t kNvidia = 0x10DE;

/// Null if `work` returns, and else a status with the message of what it threw.
OrtStatus* status_of(const std::function<void()>& work) noexcept;

void log(const OrtLogger* logger, OrtLoggingLevel level, const std::string& message);

}  // namespace octile::provider
