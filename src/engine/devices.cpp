#include "engine/devices.h"

#include <dlfcn.h>

#include <filesystem>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "core/machine.h"
#include "core/text.h"
#include "engine/cpu/cpu_backend.h"

namespace octile {
namespace {

constexpr const char* kCudaPlugin = "liboctile_cuda.so";

/// Looks only in the library folders around the program: the working directory must not choose the code that runs.
std::filesystem::path find_cuda_plugin() {
  std::error_code ignored;
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  for (const std::filesystem::path& folder :
       {program / "../lib", program / "../../lib", std::filesystem::path(OCTILE_LIBRARY_FOLDER)}) {
    if (folder.is_absolute() && std::filesystem::exists(folder / kCudaPlugin, ignored)) return folder / kCudaPlugin;
  }
  fail_machine("Cannot use CUDA: this build has no {}. Build with -DOCTILE_CUDA=on, or use --device cpu.", kCudaPlugin);
}

std::unique_ptr<Backend> open_cuda(int device, const std::string& kernels) {
  // Never closed: the CUDA runtime inside it registers exit handlers.
  void* plugin = dlopen(find_cuda_plugin().c_str(), RTLD_NOW | RTLD_LOCAL);
  void* factory = plugin ? dlsym(plugin, "octile_make_cuda_backend") : nullptr;
  if (!factory) {
    fail_machine("Cannot use CUDA: {}. Install the NVIDIA driver, or use --device cpu.", std::string(dlerror()));
  }
  return std::unique_ptr<Backend>(reinterpret_cast<Backend* (*)(int, const char*)>(factory)(device, kernels.c_str()));
}

int cuda_device_number(const std::string& device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (device == "cuda") return 0;
  const auto number = device.starts_with(kPrefix) ? parse_integer(device.substr(kPrefix.size())) : std::nullopt;
  if (number && *number >= 0 && std::in_range<int>(*number)) return static_cast<int>(*number);
  fail_input("Unknown device '{}'. Use cpu, cuda, cuda:N or auto.", device);
}

}  // namespace

std::unique_ptr<Backend> open_backend(const EngineOptions& options) {
  if (options.device == "auto") {
    // A forced kernel set names its device.
    if (options.kernels.starts_with("sm")) return open_cuda(0, options.kernels);
    try {
      if (options.kernels == "auto") return open_cuda(0, options.kernels);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): no GPU works, so "auto" means the CPU.
    }
  } else if (options.device != "cpu") {
    return open_cuda(cuda_device_number(options.device), options.kernels);
  }
  return cpu::make_backend(options.kernels, resolve_threads(options.threads));
}

}  // namespace octile
