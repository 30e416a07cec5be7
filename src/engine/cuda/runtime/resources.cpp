#include "engine/cuda/runtime/resources.h"

#include <algorithm>

#include "core/error.h"

namespace octile::cuda {
namespace {

using Event = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Destroyer<cudaEventDestroy>>;
using GraphTemplate = std::unique_ptr<std::remove_pointer_t<cudaGraph_t>, Destroyer<cudaGraphDestroy>>;

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "creating an event");
  return Event(event);
}

}  // namespace

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that a later call is not blamed.
  const char* remedy = "Check the GPU with nvidia-smi, or use --device cpu.";
  if (status == cudaErrorMemoryAllocation) remedy = "Use a smaller batch, free the GPU's memory, or use --device cpu.";
  if (status == cudaErrorNoKernelImageForDevice) remedy = "Build Octile again on this machine, or use --device cpu.";
  if (status == cudaErrorUnsupportedPtxVersion || status == cudaErrorCallRequiresNewerDriver)
    remedy = "Install a driver as new as the CUDA toolkit that Octile was built with, or use --device cpu.";
  fail_machine("The GPU failed while {}: {}. {}", doing, cudaGetErrorString(status), remedy);
}

DeviceScope::DeviceScope(int device) {
  check(cudaGetDevice(&previous_), "starting");
  changed_ = previous_ != device;
  if (changed_) check(cudaSetDevice(device), "starting");
}

DeviceScope::~DeviceScope() {
  if (changed_) cudaSetDevice(previous_);
}

std::shared_ptr<void> allocate_on_device(std::size_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<std::size_t>(bytes, 1));
  if (status != cudaSuccess) check(status, formatted("allocating {} MB", bytes >> 20U));
  return {memory, cudaFree};
}

std::shared_ptr<std::int64_t> allocate_mailbox() {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, sizeof(std::int64_t), cudaHostAllocMapped), "allocating host memory");
  return {static_cast<std::int64_t*>(memory), cudaFreeHost};
}

void copy_to_device(void* device, const void* host, std::size_t bytes) {
  check(cudaMemcpy(device, host, bytes, cudaMemcpyDefault), "receiving data");
  // From pageable memory the call returns as soon as the bytes are staged.
  check(cudaStreamSynchronize(nullptr), "receiving data");
}

void copy_to_host(void* host, const void* device, std::size_t bytes) {
  check(cudaMemcpy(host, device, bytes, cudaMemcpyDeviceToHost), "running the model");
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

Graph record_graph(cudaStream_t stream, const std::function<void()>& work) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "recording a graph");
  cudaGraph_t recorded = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
    throw;
  }
  check(cudaStreamEndCapture(stream, &recorded), "recording a graph");
  const GraphTemplate owner(recorded);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, recorded), "preparing a graph");
  return Graph(graph);
}

double time_on_stream(cudaStream_t stream, const std::function<void()>& work) {
  const Event start = make_event();
  const Event end = make_event();
  check(cudaEventRecord(start.get(), stream), "timing");
  work();
  check(cudaEventRecord(end.get(), stream), "timing");
  check(cudaEventSynchronize(end.get()), "running the model");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "timing");
  return milliseconds;
}

}  // namespace octile::cuda
