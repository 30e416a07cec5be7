// The plug-in's exported functions, and its Backend.

#include "core/error.h"
#include "engine/backend.h"
#include "engine/cuda/runtime/device_histogram.h"
#include "engine/cuda/runtime/executable.h"
#include "engine/cuda/runtime/resources.h"

namespace octile::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  [[nodiscard]] std::string description() const override {
    return formatted("cuda:{} ({}, {})", device_->ordinal, device_->name, device_->kernel_set);
  }
  [[nodiscard]] std::optional<std::string> refusal(const Step& step) const override {
    return cuda::refusal(step, device_->machine);
  }
  [[nodiscard]] bool multiplies(DataType levels) const override {
    return levels == DataType::Float8E4M3 && device_->machine.kernels == KernelSet::Hopper;
  }
  std::unique_ptr<Executable> compile(const Program& program, KernelChoices& choices) override {
    return make_executable(device_, program, choices);
  }
  void stop_tuning() override { device_->tunes = false; }
  [[nodiscard]] bool uses_host_memory() const override { return false; }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    const DeviceScope scope(device_->ordinal);
    return allocate_on_device(bytes);
  }
  void wait() override {
    const DeviceScope scope(device_->ordinal);
    check(cudaStreamSynchronize(nullptr), "running the model");
  }
  void upload(void* device, const void* host, std::size_t bytes) override {
    const DeviceScope scope(device_->ordinal);
    copy_to_device(device, host, bytes);
  }
  void download(void* host, const void* device, std::size_t bytes) override {
    const DeviceScope scope(device_->ordinal);
    copy_to_host(host, device, bytes);
  }
  double time(const std::function<void()>& work) override {
    const DeviceScope scope(device_->ordinal);
    return time_on_stream(nullptr, work);
  }
  std::unique_ptr<DeviceHistogram> make_histogram() override { return make_device_histogram(device_); }

 private:
  std::shared_ptr<Device> device_;
};

}  // namespace
}  // namespace octile::cuda

extern "C" int octile_count_cuda_devices() { return octile::cuda::count_gpus(); }

/// Null if the machine shows no GPU.
extern "C" octile::Backend* octile_make_cuda_backend(int device, const char* kernels) {
  auto opened = octile::cuda::open_device(device, kernels);
  return opened ? new octile::cuda::CudaBackend(std::move(opened)) : nullptr;
}
