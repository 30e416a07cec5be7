#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/backend.h"

namespace octile::cpu {

struct Machine;

/// The instruction sets that this machine can run, fastest first. The last is always "portable".
std::vector<std::string> available_kernel_sets();

/// `kernels` is one of `available_kernel_sets`, or "auto" for the first. A suffix of ":direct", ":chains", ":winograd2"
/// or
/// ":winograd4" forces that algorithm on every convolution that it computes exactly. `threads` is at least 1.
std::unique_ptr<Backend> make_backend(const std::string& kernels, int threads);

/// Does not check that the machine has the instructions.
std::unique_ptr<Backend> make_backend(const Machine& machine);

}  // namespace octile::cpu
