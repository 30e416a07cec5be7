#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "octile/tensor.h"

namespace octile {

/// XXH3. The same on every machine and in every release, so it may be stored. Chain calls through `seed`.
std::uint64_t hash_bytes(std::span<const std::byte> bytes, std::uint64_t seed = 0);
std::uint64_t hash_text(std::string_view text, std::uint64_t seed = 0);
/// Covers type, shape and elements.
std::uint64_t hash_tensor(const Tensor& tensor, std::uint64_t seed = 0);
/// Covers the tensors in the order of their names, but not the names.
std::uint64_t hash_tensors(const TensorMap& tensors, std::uint64_t seed = 0);

}  // namespace octile
