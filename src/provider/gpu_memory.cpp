#include "provider/gpu_memory.h"

#include <list>
#include <map>
#include <mutex>
#include <unordered_map>

#include "core/error.h"
#include "engine/arena.h"
#include "engine/devices.h"

namespace octile::provider {
namespace {

/// Opened on first use, since the host makes allocators for GPUs that it may never use. Never closed: that could come
/// after CUDA's own end.
Backend& gpu(std::uint32_t number) {
  static std::mutex mutex;
  static auto& backends = *new std::map<std::uint32_t, std::unique_ptr<Backend>>;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<Backend>& backend = backends[number];
  if (!backend) backend = open_backend({.device = formatted("cuda:{}", number)});
  return *backend;
}

/// Keeps freed blocks: CUDA is slow to give new ones, and the engine is fastest when its addresses recur.
class GpuAllocator : public OrtAllocator {
 public:
  explicit GpuAllocator(const OrtMemoryInfo* memory) : OrtAllocator{.version = ORT_API_VERSION}, memory_(memory) {
    Alloc = Reserve = [](OrtAllocator* self, std::size_t bytes) {
      void* address = nullptr;
      // The host reports a null address as a lack of memory.
      const Ort::Status ignored(status_of([&] { address = static_cast<GpuAllocator*>(self)->take(bytes); }));
      return address;
    };
    Free = [](OrtAllocator* self, void* address) { static_cast<GpuAllocator*>(self)->give_back(address); };
    Info = [](const OrtAllocator* self) { return static_cast<const GpuAllocator*>(self)->memory_; };
  }

 private:
  struct Block {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;
  };
  static constexpr std::size_t kMostIdleBytes = std::size_t{1} << 30;
  static constexpr std::size_t kMostIdleBlocks = 256;

  void* take(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto fits = [&](const Block& block) { return bytes <= block.bytes && block.bytes <= 2 * bytes + 256; };
    auto block = std::ranges::find_if(idle_, fits);
    if (block == idle_.end()) {
      const auto room = static_cast<std::size_t>(with_room_to_grow(static_cast<std::int64_t>(bytes)));
      block = idle_.insert(idle_.end(), {gpu(Ort::ConstMemoryInfo(memory_).GetDeviceId()).allocate(room), room});
      idle_bytes_ += room;
    }
    used_.emplace(block->memory.get(), block);
    idle_bytes_ -= block->bytes;
    taken_.splice(taken_.end(), idle_, block);
    return block->memory.get();
  }

  void give_back(void* address) {
    const std::scoped_lock lock(mutex_);
    const auto entry = used_.extract(address);
    if (!entry) return;
    idle_bytes_ += entry.mapped()->bytes;
    idle_.splice(idle_.begin(), taken_, entry.mapped());
    for (; idle_bytes_ > kMostIdleBytes || idle_.size() > kMostIdleBlocks; idle_.pop_back())
      idle_bytes_ -= idle_.back().bytes;
  }

  const OrtMemoryInfo* memory_;
  std::mutex mutex_;
  std::list<Block> idle_;  ///< The last freed first.
  std::list<Block> taken_;
  std::unordered_map<void*, std::list<Block>::iterator> used_;
  std::size_t idle_bytes_ = 0;
};

bool is_gpu(const OrtMemoryDevice* device) {
  const OrtEpApi& api = Ort::GetEpApi();
  return api.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
         api.MemoryDevice_GetVendorId(device) == kNvidia;
}

bool is_gpu_or_cpu(const OrtMemoryDevice* device) {
  return is_gpu(device) || Ort::GetEpApi().MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU;
}

void copy(const OrtValue* from, OrtValue* to) {
  const OrtEpApi& api = Ort::GetEpApi();
  const Ort::ConstValue source(from);
  const std::size_t bytes = source.GetTensorSizeInBytes();
  if (bytes == 0) return;
  void* const address = Ort::UnownedValue(to).GetTensorMutableRawData();
  if (const OrtMemoryDevice* device = api.Value_GetMemoryDevice(to); is_gpu(device))
    return gpu(api.MemoryDevice_GetDeviceId(device)).upload(address, source.GetTensorRawData(), bytes);
  gpu(api.MemoryDevice_GetDeviceId(api.Value_GetMemoryDevice(from)))
      .download(address, source.GetTensorRawData(), bytes);
}

}  // namespace

Ort::MemoryInfo gpu_memory(std::uint32_t number) {
  return {kVendor, OrtMemoryInfoDeviceType_GPU, kNvidia, number, OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator};
}

std::shared_ptr<void> on_gpu(Ort::ConstValue value, std::uint32_t number, const Ort::KernelContext& context) {
  void* const data = const_cast<void*>(value.GetTensorRawData());
  const std::size_t bytes = value.GetTensorSizeInBytes();
  if (bytes == 0 || is_gpu(Ort::GetEpApi().Value_GetMemoryDevice(value))) return {std::shared_ptr<void>(), data};
  const auto allocator = std::make_shared<Ort::Allocator>(context.GetAllocator(*gpu_memory(number)));
  std::shared_ptr<void> copy(allocator->Alloc(bytes), [allocator](void* address) { allocator->Free(address); });
  if (!copy) fail_machine("The GPU has no room for an input of {} bytes. Use smaller batches.", bytes);
  gpu(number).upload(copy.get(), data, bytes);
  return copy;
}

OrtAllocator* make_gpu_allocator(const OrtMemoryInfo* memory) { return new GpuAllocator(memory); }
void release_gpu_allocator(OrtAllocator* allocator) { delete static_cast<GpuAllocator*>(allocator); }

OrtDataTransferImpl* make_gpu_transfer() {
  return new OrtDataTransferImpl{
      .ort_version_supported = ORT_API_VERSION,
      .Release = [](OrtDataTransferImpl* self) noexcept { delete self; },
      .CanCopy =
          [](const OrtDataTransferImpl*, const OrtMemoryDevice* from, const OrtMemoryDevice* to) noexcept {
            return (is_gpu(from) || is_gpu(to)) && is_gpu_or_cpu(from) && is_gpu_or_cpu(to);
          },
      .CopyTensors =
          [](OrtDataTransferImpl*, const OrtValue** from, OrtValue** to, OrtSyncStream**, std::size_t count) noexcept {
            return status_of([&] {
              for (std::size_t i = 0; i < count; ++i) copy(from[i], to[i]);
            });
          }};
}

}  // namespace octile::provider
