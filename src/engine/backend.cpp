#include "engine/backend.h"

#include <chrono>
#include <cstring>

namespace octile {

std::shared_ptr<void> Backend::allocate(std::size_t bytes) {
  const auto block = std::make_shared<Tensor>(DataType::UInt8, Shape{static_cast<std::int64_t>(bytes)});
  return {block, block->data()};
}

void Backend::upload(void* device, const void* host, std::size_t bytes) { std::memcpy(device, host, bytes); }

void Backend::download(void* host, const void* device, std::size_t bytes) { std::memcpy(host, device, bytes); }

double Backend::time(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace octile
