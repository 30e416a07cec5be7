#include "cluster/launch.h"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <thread>

#include "cluster/relay.h"
#include "core/log.h"
#include "core/plugin.h"
#include "core/text.h"

namespace octile {
namespace {

using Transport = Launch::Transport;

constexpr const char* kHowToWorkAlone = "To let each process do a job of its own, set OCTILE_LAUNCHER=none.";

/// The variables that one kind of launcher sets.
struct Launcher {
  const char* rank;
  const char* size;
  const char* local_rank;
  std::optional<Transport> transport;  ///< Nothing: MPI if the launcher has prepared for it.
};

/// The innermost first: torchrun and mpirun are often started by srun. SLURM_NTASKS would not do, since a batch script
/// has it too.
constexpr std::array kLaunchers{
    Launcher{"RANK", "WORLD_SIZE", "LOCAL_RANK", Transport::Torch},
    Launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", Transport::Mpi},
    Launcher{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", Transport::Mpi},
    Launcher{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", std::nullopt},
};

int number_in(const Environment& variable, const char* name, int low, int high) {
  const std::optional<std::int64_t> number = parse_integer(variable(name));
  if (number && *number >= low && *number <= high) return static_cast<int>(*number);
  fail_input("Cannot use {}='{}': it should be a number from {} to {}. Correct it, or set OCTILE_LAUNCHER=none.", name,
             variable(name), low, high);
}

/// "node03" for "node[03-07,09],other".
std::string first_host(const std::string& nodes) {
  std::string host;
  for (std::size_t i = 0; i < nodes.size() && nodes[i] != ','; ++i) {
    if (nodes[i] != '[') {
      host += nodes[i];
      continue;
    }
    host += nodes.substr(i + 1, nodes.find_first_of("-,]", i) - i - 1);
    i = std::min(nodes.find(']', i), nodes.size());
  }
  return host;
}

void locate_store(Launch& launch, const Environment& variable) {
  launch.host = variable("MASTER_ADDR").empty() ? first_host(variable("SLURM_STEP_NODELIST")) : variable("MASTER_ADDR");
  if (launch.host.empty()) {
    fail_input("Cannot find the other {} processes: MASTER_ADDR is not set. Set it to the host of rank 0.",
               launch.size - 1);
  }
  if (!variable("MASTER_PORT").empty()) {
    launch.port = number_in(variable, "MASTER_PORT", 1, 65535);
  } else if (const auto job = parse_integer(variable("SLURM_JOB_ID"))) {
    launch.port = 24553 + static_cast<int>(*job % 10000);  // Dipoorlet's, which a site's firewall may already allow.
  } else {
    launch.port = 29500;  // PyTorch's.
  }
  launch.serves = launch.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  launch.attempt = variable("TORCHELASTIC_RESTART_COUNT");
}

int count_gpu_files() {
  int count = 0;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/dev", ignored)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with("nvidia") && parse_integer(name.substr(6))) ++count;
  }
  return count;
}

/// MPI_Init waits for ever if a script starts Octile on only some of its ranks, and cannot be interrupted.
void exit_unless_stopped(const std::stop_token& stop) {
  constexpr std::chrono::minutes kPatience{5};
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, kPatience, [] { return false; });
  if (stop.stop_requested()) return;
  log_line(Verbosity::Silent, formatted("error: The other MPI processes did not join. {}", kHowToWorkAlone));
  std::_Exit(3);
}

Joined connect(const Launch& launch) {
  if (launch.transport == Transport::Torch) return join_through_python(launch);
  const std::jthread watchdog(exit_unless_stopped);
  const std::filesystem::path plugin = find_plugin("liboctile_mpi.so");
  if (plugin.empty()) return join_through_python(launch);
  const PluginEntry entry = load_plugin(plugin, "octile_join_mpi");
  if (!entry.address) {
    fail_machine("Cannot join {} processes through MPI: {}. Build it again with 'make plugins'. {}", launch.size,
                 entry.failure, kHowToWorkAlone);
  }
  return {std::unique_ptr<Collective>(reinterpret_cast<Collective* (*)()>(entry.address)())};
}

std::optional<std::string> system_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? std::optional<std::string>(value) : std::nullopt;
}

const Launcher* find_launcher(const Environment& variable) {
  const auto* const launcher = std::ranges::find_if(
      kLaunchers, [&](const Launcher& row) { return !variable(row.rank).empty() && !variable(row.size).empty(); });
  return launcher == kLaunchers.end() ? nullptr : launcher;
}

void note_unused_launcher(const Environment& variable) {
  const Launcher* launcher = find_launcher(variable);
  if (!launcher || !variable("OCTILE_LAUNCHER").empty() || parse_integer(variable(launcher->size)) <= 1) return;
  note("This process does the whole job. If all {} of its launcher are to share one, set OCTILE_LAUNCHER=auto.",
       variable(launcher->size));
}

}  // namespace

std::optional<Launch> detect_launch(const Environment& variable, bool is_asked_for) {
  std::string choice = variable("OCTILE_LAUNCHER");
  if (choice.empty()) choice = is_asked_for ? "auto" : "none";
  if (choice != "none" && choice != "auto" && choice != "mpi" && choice != "torch") {
    fail_input("Cannot use OCTILE_LAUNCHER='{}'. Set it to none, auto, mpi or torch.", choice);
  }
  const Launcher* launcher = find_launcher(variable);
  if (choice == "none" || !launcher) return std::nullopt;

  Launch launch{.size = number_in(variable, launcher->size, 1, 1 << 20)};
  if (launch.size == 1) return std::nullopt;
  launch.rank = number_in(variable, launcher->rank, 0, launch.size - 1);
  const bool is_placed = !variable(launcher->local_rank).empty();
  launch.local_rank = is_placed ? number_in(variable, launcher->local_rank, 0, launch.size - 1) : launch.rank;
  launch.transport = launcher->transport.value_or(variable("PMIX_RANK").empty() ? Transport::Torch : Transport::Mpi);
  if (choice != "auto") launch.transport = choice == "mpi" ? Transport::Mpi : Transport::Torch;
  if (launch.transport == Transport::Torch) locate_store(launch, variable);
  return launch;
}

std::optional<std::string> own_gpu(const std::optional<std::string>& visible, int gpu_count, int local_rank) {
  if (!visible) return gpu_count > 0 ? std::optional(std::to_string(local_rank % gpu_count)) : std::nullopt;
  const std::vector<std::string> gpus = split(*visible, ',');
  return gpus[local_rank % gpus.size()];
}

void join_launched_processes(bool is_asked_for) {
  const Environment variable = [](const char* name) { return system_variable(name).value_or(""); };
  const std::optional<Launch> launch = detect_launch(variable, is_asked_for);
  if (!launch) return note_unused_launcher(variable);
  // Through the environment, so that it also holds for the processes that this one starts.
  if (const auto gpu = own_gpu(system_variable("CUDA_VISIBLE_DEVICES"), count_gpu_files(), launch->local_rank)) {
    ::setenv("CUDA_VISIBLE_DEVICES", gpu->c_str(), 1);
  }
  auto [processes, lack] = connect(*launch);
  if (!processes) return warn("Each of the {} processes does the whole job: {}.", launch->size, lack);
  if (launch->rank == 0) {
    note("{} processes share this job, through {}. {}", launch->size,
         launch->transport == Transport::Mpi ? "MPI" : "torch.distributed", kHowToWorkAlone);
  }
  if (processes->size() != launch->size) {
    fail_machine(
        "The launcher started {} processes, but MPI sees {}. Use the mpirun of the MPI that mpi4py or the plug-in "
        "was built with, or srun --mpi=pmix, or set OCTILE_LAUNCHER=torch.",
        launch->size, processes->size());
  }
  set_world(std::move(processes));
  if (!is_first_rank()) set_verbosity(Verbosity::Silent);
}

}  // namespace octile
