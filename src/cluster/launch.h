#pragma once

// Finds out from the environment whether a launcher started several of this process, and joins them.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace octile {

/// The value of a variable, or "".
using Environment = std::function<std::string(const char* name)>;

struct Launch {
  enum class Transport : std::uint8_t { Mpi, Torch };
  Transport transport = Transport::Mpi;
  int rank = 0;
  int size = 1;
  int local_rank = 0;  ///< Among the processes on this machine.

  // Where torch.distributed's store is.
  std::string host;
  int port = 0;
  bool serves = false;  ///< This process has to run it, because the launcher does not.
  std::string attempt;  ///< Tells apart the restarts that share it.
};

/// Nothing unless there are several processes and the user has asked that they share one job, by OCTILE_LAUNCHER or by
/// a flag. A launcher's variables alone do not tell: tasks with jobs of their own have them too, and so has all that
/// they start. Throws if the variables contradict each other.
std::optional<Launch> detect_launch(const Environment& variable, bool is_asked_for = false);

/// CUDA_VISIBLE_DEVICES for a process: one of `visible`, or of the machine's `gpu_count` if that is not set.
std::optional<std::string> own_gpu(const std::optional<std::string>& visible, int gpu_count, int local_rank);

/// If `detect_launch` finds something: narrows this one to its own GPU, joins the others, sets `world()`, and
/// silences all but the first. Call it before any thread starts or any GPU is used.
void join_launched_processes(bool is_asked_for = false);

}  // namespace octile
