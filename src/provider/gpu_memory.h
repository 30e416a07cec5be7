#pragma once

// Lets the host keep tensors on a GPU, though it has no CUDA of its own.

#include <memory>

#include "provider/host.h"

namespace octile::provider {

Ort::MemoryInfo gpu_memory(std::uint32_t number);

/// `memory` must outlive it.
OrtAllocator* make_gpu_allocator(const OrtMemoryInfo* memory);
void release_gpu_allocator(OrtAllocator* allocator);

/// The value's elements in the memory of that GPU. The host may hand over a result of its own where it lies.
std::shared_ptr<void> on_gpu(Ort::ConstValue value, std::uint32_t number, const Ort::KernelContext& context);

/// It releases itself when the host asks.
OrtDataTransferImpl* make_gpu_transfer();

}  // namespace octile::provider
