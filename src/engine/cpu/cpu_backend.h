#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/backend.h"

namespace octile::cpu {

/// The instruction sets that this machine can run, fastest first. The last is always "portable".
std::vector<std::string> available_kernel_sets();

/// `kernels` is one of `available_kernel_sets`, or "auto" for the first. `threads` is at least 1.
std::unique_ptr<Backend> make_backend(const std::string& kernels, int threads);

}  // namespace octile::cpu
