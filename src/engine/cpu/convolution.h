#pragma once

// The algorithms for a convolution, and what they share.

#include <cstdint>
#include <optional>

#include "engine/cpu/kernel.h"

namespace octile::cpu {

struct Layer {
  const Convolution& convolution;
  const Step& step;
  const Machine& machine;
  StepCache& cache;
};

// Each algorithm has a rough cost in cycles on one core, which is nothing if it cannot compute the layer exactly.

double direct_cycles(const Layer& layer, const Multiplier& multiplier);
Kernel direct_kernel(const Layer& layer, const Multiplier& multiplier);

std::optional<double> chained_cycles(const Layer& layer);
Kernel chained_kernel(const Layer& layer);

std::optional<double> matrix_cycles(const Layer& layer);
Kernel matrix_kernel(const Layer& layer);

/// `outputs` is the side of a tile of the output: 2 or 4.
std::optional<double> winograd_cycles(const Layer& layer, int outputs);
Kernel winograd_kernel(const Layer& layer, int outputs);

bool suits_depthwise(const Layer& layer);
Kernel depthwise_kernel(const Layer& layer);

/// Whether each output pixel reads only its own input pixel, and those are evenly spaced.
bool is_matrix_product(const Layer& layer);

/// What real zero is staged as, in each of its bytes.
int zero_byte(const Layer& layer, Element element);

/// By filter: what a sum starts from, to cancel a zero point that staged inputs still have.
std::shared_ptr<const std::vector<std::int32_t>> initial_sums(const Layer& layer, Element element);

/// Cycles for work that streams `weight_bytes` from memory while it multiplies.
double overlapped_cycles(double multiply_cycles, double weight_bytes);

/// The machine's threads, or 1 if the layer is over before they could share it.
int useful_threads(const Layer& layer);

/// How many filters, in multiples of `unit`, a task should take so that `pieces` of the input give each thread a few.
std::int64_t filters_per_task(std::int64_t filters, std::int64_t unit, std::int64_t pieces, int threads);

/// `count` pixels of one input row, `step` apart, starting at column `x`. They may reach into the padding.
struct RowPiece {
  std::int64_t image = 0;
  std::int64_t y = 0;
  std::int64_t x = 0;
  std::int64_t step = 1;
  std::int64_t count = 0;
  std::int64_t first_channel = 0;
  std::int64_t channels = 0;
};

/// How input pixels lie in working memory.
struct Staging {
  const VectorKernels* vectors = nullptr;
  Element element = Element::Float;
  std::int64_t pitch = 0;  ///< Elements from one pixel to the next.
  int zero_byte = 0;       ///< What padding is filled with.
};

/// May overwrite kMaxVectorBytes past the piece's end.
void stage_row(const Image& input, const RowPiece& piece, const Staging& staging, const Workspace& workspace,
               std::byte* staged);

}  // namespace octile::cpu
