#include "engine/cuda/runtime/device.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/hash.h"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/plan/driver.h"
#include "engine/cuda/runtime/resources.h"

namespace octile::cuda {
namespace {

struct KernelSetRow {
  std::string_view name;
  KernelSet kernels;
  int lowest_capability;
  int highest_capability;
  int shared_bytes;  ///< The most that a card of this kind gives a block.
};

// Fastest first: "auto" takes the first that the card runs.
constexpr std::array kKernelSets{KernelSetRow{"sm90", KernelSet::Hopper, 90, 90, 227 << 10},
                                 KernelSetRow{"sm80", KernelSet::Ampere, 80, 1000, 163 << 10},
                                 KernelSetRow{"sm75", KernelSet::Turing, 75, 1000, 64 << 10}};

/// 0 if there is none.
int driver_version() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "starting");
  return driver;
}

cudaDeviceProp properties_of(int ordinal, int count) {
  if (ordinal >= count) fail_input("There is no cuda:{}: the GPUs here are cuda:0 to cuda:{}.", ordinal, count - 1);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "starting");
  return properties;
}

KernelSetRow find_kernel_set(const std::string& name, const cudaDeviceProp& properties) {
  if (name != "auto" && std::ranges::count(kKernelSets, name, &KernelSetRow::name) == 0) {
    fail_input("CUDA has no kernels '{}'. Use auto, sm90, sm80 or sm75.", name);
  }
  const int capability = properties.major * 10 + properties.minor;
  for (const KernelSetRow& row : kKernelSets) {
    const bool runs = capability >= row.lowest_capability && capability <= row.highest_capability;
    const bool built = row.kernels != KernelSet::Hopper || warpgroup_levels_kernel(0, {}) != nullptr;
    if (runs && built && (name == "auto" || name == row.name)) return row;
  }
  fail_machine("The {} (compute capability {}.{}) cannot run the kernels '{}'; the oldest need 7.5. Use {}.",
               std::string(properties.name), properties.major, properties.minor, name,
               capability < 75 ? "--device cpu" : "--kernels auto");
}

}  // namespace

int count_gpus() {
  const int driver = driver_version();
  if (driver == 0) return 0;
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary) return 0;
  if (status == cudaErrorInsufficientDriver)
    fail_machine("The GPU cannot be used. {}", old_driver_advice(driver, CUDART_VERSION));
  fail_machine("The GPU cannot be used: {}. Check the driver with nvidia-smi, or use --device cpu.",
               cudaGetErrorString(status));
}

std::shared_ptr<Device> open_device(int ordinal, const std::string& kernels) {
  const int count = count_gpus();
  if (count == 0) return nullptr;
  const cudaDeviceProp properties = properties_of(ordinal, count);
  const std::size_t colon = kernels.find(':');
  KernelSetRow row = find_kernel_set(kernels.substr(0, colon), properties);
  const DeviceScope scope(ordinal);
  // Fails now, while "auto" can still turn to the CPU, if the build has no code for this card.
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, elementwise_kernel()), "loading a kernel");
  // A later card can run a build that is only for Turing, in which Ampere's own kernels are empty.
  if (attributes.ptxVersion < 80) row = kKernelSets.back();

  auto device = std::make_shared<Device>();
  device->ordinal = ordinal;
  device->name = properties.name;
  device->kernel_set = row.name;
  device->machine = {row.kernels, properties.multiProcessorCount,
                     std::min(row.shared_bytes, static_cast<int>(properties.sharedMemPerBlockOptin))};
  device->machine.driver = driver_version();
  device->machine.overlaps = attributes.ptxVersion >= 90;
  device->machine.splits_floats = row.kernels != KernelSet::Turing && properties.minor == 0 && properties.major <= 10;
  // Sixteen is beyond what CUDA promises, but every whole Hopper card has it; small MIG slices may not.
  if (row.kernels == KernelSet::Hopper)
    device->machine.largest_cluster = properties.multiProcessorCount >= 100 ? 16 : 8;
  if (colon != std::string::npos) device->seed = hash_text(kernels);
  return device;
}

std::shared_ptr<Table> share_table(Device& device, const std::string& key, const std::function<Bytes()>& make) {
  const std::scoped_lock lock(device.tables_mutex);
  std::shared_ptr<Table> table = device.tables[key].lock();
  if (table) return table;
  const Bytes bytes = make();
  table = std::make_shared<Table>(allocate_on_device(bytes.size()), bytes.size());
  copy_to_device(table->memory.get(), bytes.data(), bytes.size());
  device.tables[key] = table;
  return table;
}

}  // namespace octile::cuda
