// The library's two exported functions. ONNX Runtime wants all the devices of one provider to have the same kind of
// memory, so the CPU and the GPUs have a provider each.

#include <list>

#include "core/error.h"
#include "core/text.h"
#include "engine/devices.h"
#include "provider/gpu_memory.h"
#include "provider/provider.h"

namespace octile::provider {
namespace {

constexpr const char* kDeviceKey = "device";

struct Factory : OrtEpFactory {
  bool is_for_gpus = false;
  const OrtLogger* logger = nullptr;
  std::list<std::unique_ptr<OrtHardwareDevice, void (*)(OrtHardwareDevice*)>> gpus;
  std::list<Ort::MemoryInfo> memories;

  [[nodiscard]] const char* name() const {
    return is_for_gpus ? "OctileCUDAExecutionProvider" : "OctileExecutionProvider";
  }
};

Factory& factory_of(OrtEpFactory* self) { return *static_cast<Factory*>(self); }

OrtEpDevice* make_device(Factory& factory, const OrtHardwareDevice* hardware, const std::string& name) {
  Ort::KeyValuePairs metadata;
  metadata.Add(kDeviceKey, name.c_str());
  OrtEpDevice* device = nullptr;
  Ort::ThrowOnError(Ort::GetEpApi().CreateEpDevice(&factory, hardware, metadata, nullptr, &device));
  return device;
}

/// The host finds GPUs by their displays, and so misses those of a server or a container. CUDA is asked instead.
std::size_t list_gpus(Factory& factory, std::span<OrtEpDevice*> devices) {
  std::size_t count = 0;
  const Ort::Status status(status_of([&] { count = std::min<std::size_t>(count_gpus(), devices.size()); }));
  if (!status.IsOK()) log(factory.logger, ORT_LOGGING_LEVEL_WARNING, status.GetErrorMessage());
  const OrtEpApi& api = Ort::GetEpApi();
  for (std::uint32_t number = 0; number < count; ++number) {
    OrtHardwareDevice* hardware = nullptr;
    Ort::ThrowOnError(
        api.CreateHardwareDevice(OrtHardwareDeviceType_GPU, kNvidia, number, "NVIDIA", nullptr, &hardware));
    factory.gpus.emplace_back(hardware, api.ReleaseHardwareDevice);
    devices[number] = make_device(factory, hardware, formatted("cuda:{}", number));
    factory.memories.push_back(gpu_memory(number));
    Ort::ThrowOnError(api.EpDevice_AddAllocatorInfo(devices[number], factory.memories.back()));
  }
  return count;
}

std::size_t list_cpu(Factory& factory, std::span<const OrtHardwareDevice* const> known,
                     std::span<OrtEpDevice*> devices) {
  const auto cpu = std::ranges::find(known, OrtHardwareDeviceType_CPU, Ort::GetApi().HardwareDevice_Type);
  if (cpu == known.end() || devices.empty()) return 0;
  devices[0] = make_device(factory, *cpu, "cpu");
  return 1;
}

/// The host stores a provider's options among the session's own.
std::map<std::string, std::string> settings_for(const Factory& factory, const OrtSessionOptions* options) {
  OrtKeyValuePairs* entries = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(options, &entries));
  const std::string prefix = formatted("ep.{}.", lower_case(factory.name()));
  std::map<std::string, std::string> settings;
  for (const auto& [key, value] : Ort::KeyValuePairs(entries).GetKeyValuePairs()) {
    if (key.starts_with(prefix)) settings[key.substr(prefix.size())] = value;
  }
  return settings;
}

void add_gpu_memory(Factory& factory) {
  factory.CreateAllocator = [](OrtEpFactory* self, const OrtMemoryInfo* memory, const OrtKeyValuePairs*,
                               OrtAllocator** allocator) noexcept {
    return status_of([&] { *allocator = factory_of(self).is_for_gpus ? make_gpu_allocator(memory) : nullptr; });
  };
  factory.ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* allocator) noexcept { release_gpu_allocator(allocator); };
  factory.CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** transfer) noexcept {
    return status_of([&] { *transfer = factory_of(self).is_for_gpus ? make_gpu_transfer() : nullptr; });
  };
  // A run returns once the GPU has finished it.
  factory.IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
}

std::unique_ptr<Factory> make_factory(bool is_for_gpus, const OrtLogger* logger) {
  auto factory = std::make_unique<Factory>();
  factory->ort_version_supported = ORT_API_VERSION;
  factory->is_for_gpus = is_for_gpus;
  factory->logger = logger;
  factory->GetName = [](const OrtEpFactory* self) noexcept { return static_cast<const Factory*>(self)->name(); };
  factory->GetVendor = [](const OrtEpFactory*) noexcept { return kVendor; };
  factory->GetVendorId = [](const OrtEpFactory*) noexcept { return std::uint32_t{0}; };
  factory->GetVersion = [](const OrtEpFactory*) noexcept { return OCTILE_VERSION; };
  factory->GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* known, std::size_t known_count,
                                    OrtEpDevice** devices, std::size_t most, std::size_t* count) noexcept {
    return status_of([&] {
      Factory& own = factory_of(self);
      *count = own.is_for_gpus ? list_gpus(own, {devices, most}) : list_cpu(own, {known, known_count}, {devices, most});
    });
  };
  factory->CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const* metadata,
                         std::size_t count, const OrtSessionOptions* options, const OrtLogger* session_logger,
                         OrtEp** provider) noexcept {
    return status_of([&] {
      if (count != 1) fail_input("Octile's provider runs on one device, and was given {}. Pick one.", count);
      const Factory& own = factory_of(self);
      *provider = std::make_unique<Provider>(own.name(), Ort::GetApi().GetKeyValue(metadata[0], kDeviceKey),
                                             settings_for(own, options), session_logger)
                      .release();
    });
  };
  factory->ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); };
  add_gpu_memory(*factory);
  return factory;
}

}  // namespace
}  // namespace octile::provider

// NOLINTBEGIN(readability-identifier-naming): ONNX Runtime looks for these names.
extern "C" OrtStatus* CreateEpFactories(const char* /*registered_name*/, const OrtApiBase* host,
                                        const OrtLogger* logger, OrtEpFactory** factories, std::size_t most,
                                        std::size_t* count) {
  const OrtApi* api = host->GetApi(ORT_API_VERSION);
  if (!api) return host->GetApi(1)->CreateStatus(ORT_FAIL, "Octile's provider needs ONNX Runtime 1.24 or later.");
  Ort::InitApi(api);
  return octile::provider::status_of([&] {
    for (*count = 0; *count < std::min<std::size_t>(most, 2); ++*count)
      factories[*count] = octile::provider::make_factory(*count == 1, logger).release();
  });
}

extern "C" OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<octile::provider::Factory*>(factory);
  return nullptr;
}
// NOLINTEND(readability-identifier-naming)
