#pragma once

#include <memory>
#include <string>

#include "cluster/launch.h"
#include "core/collective.h"

namespace octile {

struct Joined {
  std::unique_ptr<Collective> processes;  ///< Null if what it takes is not installed,
  std::string lack;                       ///< which this then says.
};

/// Joins the processes of `launch` through the PyTorch or the mpi4py of $OCTILE_PYTHON, or else of python3.
Joined join_through_python(const Launch& launch);

}  // namespace octile
