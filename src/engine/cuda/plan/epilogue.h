#pragma once

#include "engine/cuda/plan/packing.h"

namespace octile::cuda {

/// What a kernel can do for its epilogue.
struct EpilogueChoice {
  bool levels = false;
  bool stage_residual = false;
  int run = kNarrowRun;
};

/// Whether the step can take the short way (`Epilogue::levels`) in runs of `run` filters.
bool suits_levels(const Step& convolution, int run);

/// The quickest epilogue for a tensor-core tile of `columns`, in a kernel that can or cannot stage a residual.
EpilogueChoice choose_epilogue(const Step& convolution, int columns, bool can_stage);

/// Shared memory for the staged residual of so many elements.
int staging_bytes(const Step& convolution, const EpilogueChoice& choice, int elements);

Epilogue bind_epilogue(const Step& convolution, const EpilogueChoice& choice, const Columns& columns,
                       const Memory& memory);

}  // namespace octile::cuda
