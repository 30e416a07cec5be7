#pragma once

#include "engine/cuda/plan/packing.h"

namespace octile::cuda {

/// A Clip, or nothing, with the bounds as unsigned levels of `output`.
Function in_levels(Function clip, const View& output);

/// Whether the step can take a path other than the general one, in runs of `run` filters.
bool suits(const Step& convolution, Epilogue::Path path, int run);

/// Whether a tensor-core tile of `columns` holds both halves of the gate, if there is one.
bool suits_gate(const Step& convolution, int columns);

/// The quickest path for a tensor-core tile of `columns`.
Epilogue::Path choose_path(const Step& convolution, int columns);

/// Shared memory for the staged residual of so many elements.
int staging_bytes(const Step& convolution, Epilogue::Path path, int elements);

/// Where the input's zero point leaves the sums.
enum class ZeroPoint : std::uint8_t { InKernel, InBiases };

Epilogue bind_epilogue(const Step& convolution, Epilogue::Path path, const Columns& columns, const Memory& memory,
                       ZeroPoint zero_point = ZeroPoint::InKernel);

}  // namespace octile::cuda
