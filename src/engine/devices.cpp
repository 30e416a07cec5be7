#include "engine/devices.h"

#include <filesystem>
#include <mutex>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/machine.h"
#include "core/plugin.h"
#include "core/text.h"
#include "engine/cpu/cpu_backend.h"

namespace octile {
namespace {

constexpr const char* kCudaPlugin = "liboctile_cuda.so";

void* cuda_entry(const std::filesystem::path& plugin, const char* symbol) {
  const PluginEntry entry = load_plugin(plugin, symbol);
  if (!entry.address) fail_machine("Cannot use CUDA: {}. Install Octile again, or use --device cpu.", entry.failure);
  return entry.address;
}

/// Null if the machine shows no GPU. Throws if it has one that cannot be used.
std::unique_ptr<Backend> find_cuda(const std::filesystem::path& plugin, int device, const std::string& kernels) {
  const auto make_backend =
      reinterpret_cast<Backend* (*)(int, const char*)>(cuda_entry(plugin, "octile_make_cuda_backend"));
  return std::unique_ptr<Backend>(make_backend(device, kernels.c_str()));
}

std::unique_ptr<Backend> open_cuda(int device, const std::string& kernels) {
  const std::filesystem::path plugin = find_plugin(kCudaPlugin);
  if (plugin.empty()) {
    fail_machine("Cannot use CUDA: this build has no {}. Build with -DOCTILE_CUDA=on, or use --device cpu.",
                 kCudaPlugin);
  }
  std::unique_ptr<Backend> backend = find_cuda(plugin, device, kernels);
  if (!backend) fail_machine("No GPU can be used: none was found. Check with nvidia-smi, or use --device cpu.");
  return backend;
}

/// Null if no GPU works.
std::unique_ptr<Backend> try_cuda() {
  const std::filesystem::path plugin = find_plugin(kCudaPlugin);
  try {
    return plugin.empty() ? nullptr : find_cuda(plugin, 0, "auto");
  } catch (const Error& error) {
    static std::once_flag warned;
    std::call_once(warned, [&] { warn("Running on the CPU. {}", error.what()); });
    return nullptr;
  }
}

int cuda_device_number(const std::string& device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (device == "cuda") return 0;
  const auto number = device.starts_with(kPrefix) ? parse_integer(device.substr(kPrefix.size())) : std::nullopt;
  if (number && *number >= 0 && std::in_range<int>(*number)) return static_cast<int>(*number);
  fail_input("Unknown device '{}'. Use cpu, cuda, cuda:N or auto.", device);
}

}  // namespace

int count_gpus() {
  const std::filesystem::path plugin = find_plugin(kCudaPlugin);
  return plugin.empty() ? 0 : reinterpret_cast<int (*)()>(cuda_entry(plugin, "octile_count_cuda_devices"))();
}

std::unique_ptr<Backend> open_backend(const EngineOptions& options) {
  if (options.device == "auto") {
    // A forced kernel set names its device.
    if (options.kernels.starts_with("sm")) return open_cuda(0, options.kernels);
    if (std::unique_ptr<Backend> gpu = options.kernels == "auto" ? try_cuda() : nullptr) return gpu;
  } else if (options.device != "cpu") {
    return open_cuda(cuda_device_number(options.device), options.kernels);
  }
  return cpu::make_backend(options.kernels, resolve_threads(options.threads));
}

}  // namespace octile
