#include "train/torch/gpu.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <memory>

namespace at::cuda {
// Its own header needs those of cuBLAS, cuSPARSE and cuSOLVER, which pip does not always install whole.
TORCH_CUDA_CPP_API cudaDeviceProp* getDeviceProperties(c10::DeviceIndex device);
}  // namespace at::cuda

namespace octile::train {

std::string open_gpu(int number) {
  if (number >= c10::cuda::device_count()) return "";
  const auto index = static_cast<c10::DeviceIndex>(number);
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::set_device(index);
  // The default stream cannot be captured.
  c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool(false, index));
  at::globalContext().setBenchmarkCuDNN(true);
  // Its 10 bits of mantissa are well beyond those of any grid.
  at::globalContext().setAllowTF32CuBLAS(true);
  return at::cuda::getDeviceProperties(index)->name;
}

std::function<void()> capture(const std::function<void()>& work) {
  c10::cuda::device_synchronize();
  c10::cuda::CUDACachingAllocator::emptyCache();  // A graph has a pool of its own.
  const auto graph = std::make_shared<at::cuda::CUDAGraph>();
  graph->capture_begin();
  work();
  graph->capture_end();
  return [graph] { graph->replay(); };
}

}  // namespace octile::train
