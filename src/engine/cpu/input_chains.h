#pragma once

// Products of a signed matrix with Int8 weights by the chains of chains.h, which here are made of the inputs at each
// run. The weights, moved up by 128, are the unsigned bytes. So they may be large, and take one byte each.

#include <cstddef>
#include <cstdint>
#include <functional>

#include "engine/cpu/kernel_set.h"

namespace octile::cpu {

class InputChains {
 public:
  static constexpr std::int64_t kPanel = kMaxChainPixels;  ///< Filters that are multiplied at once.
  static constexpr std::int64_t kMostRows = 128;

  InputChains(const ChainKernels* kernels, std::int64_t depth);

  /// Lays `weights` out in `panels` panels, with row i as the filter `place(i)`.
  [[nodiscard]] Tensor pack_weights(const Tensor& weights, std::int64_t panels,
                                    const std::function<std::int64_t(std::int64_t)>& place) const;

  /// The most that the chains of `rows` rows can take.
  [[nodiscard]] std::int64_t bytes(std::int64_t rows) const;
  /// `inputs` is Int8 with zero point 0 and contiguous columns.
  void make(const Block& inputs, std::byte* chains) const;

  /// Sets sums[row][filter] for the first `filters` of a panel, in whole vectors.
  void multiply(const std::byte* chains, const Tensor& packed, std::int64_t panel, int filters, std::int32_t* sums,
                std::int64_t pitch, const Upcoming& upcoming) const;

 private:
  const ChainKernels* kernels_;
  std::int64_t words_;
  std::int64_t slice_words_;
};

}  // namespace octile::cpu
