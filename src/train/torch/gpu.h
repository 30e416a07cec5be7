#pragma once

// What needs a LibTorch with CUDA. gpu.cpp or no_gpu.cpp provides it.

#include <functional>
#include <string>

namespace octile::train {

/// Makes this GPU the current one and returns its name, or "" if there is no such GPU.
std::string open_gpu(int number);

/// Records the kernels that `work` launches, without running them, and returns what replays them.
std::function<void()> capture(const std::function<void()>& work);

}  // namespace octile::train
