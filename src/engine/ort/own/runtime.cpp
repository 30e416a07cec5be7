#include "engine/ort/runtime.h"

#include <cstdlib>
#include <new>

namespace octile {
namespace {

/// The program's own `new`, for the sessions without an arena.
OrtAllocator* plain_allocator() {
  static constexpr std::align_val_t kAlignment{64};
  static OrtAllocator allocator{
      .version = ORT_API_VERSION,
      // Its kernels may read a little beyond the end.
      .Alloc = [](OrtAllocator*, std::size_t size) { return ::operator new(size + 64, kAlignment); },
      .Free = [](OrtAllocator*, void* block) { ::operator delete(block, kAlignment); },
      .Info = [](const OrtAllocator*) -> const OrtMemoryInfo* {
        static const auto* const kHost =
            new Ort::MemoryInfo(Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault));
        return *kHost;
      }};
  return &allocator;
}

}  // namespace

std::shared_ptr<const Ort::Env> open_runtime() {
  // Never destroyed: sessions and their outputs may live in other static objects.
  static const auto* const kEnvironment = [] {
    // The official library reports to its makers and stores a device's identifier, and only this stops all of it.
    setenv("ORT_DISABLE_TELEMETRY", "1", /*overwrite=*/1);
    Ort::InitApi();
    auto* created = new Ort::Env(ORT_LOGGING_LEVEL_FATAL, "octile");
    created->DisableTelemetryEvents();
    created->RegisterAllocator(plain_allocator());
    return created;
  }();
  return {std::shared_ptr<void>(), kEnvironment};
}

}  // namespace octile
