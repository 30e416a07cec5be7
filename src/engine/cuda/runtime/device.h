#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "engine/cuda/plan/task.h"

namespace octile::cuda {

struct Table {
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
};

/// A GPU, and what its executables share.
struct Device {
  int ordinal = 0;
  std::string name;
  std::string kernel_set;
  Machine machine;
  /// If set, kernels are drawn by this seed and not timed, so that tests reach those that would not win.
  std::optional<std::uint64_t> seed;
  bool tunes = true;

  std::mutex tables_mutex;
  std::map<std::string, std::weak_ptr<Table>> tables;  ///< Each lives as long as an executable uses it.
};

int count_gpus();

/// Null if the machine shows no GPU. `kernels` is "auto", "sm90", "sm80" or "sm75", optionally followed by ":SEED".
std::shared_ptr<Device> open_device(int ordinal, const std::string& kernels);

/// The table under `key`, made and uploaded if no executable holds it.
std::shared_ptr<Table> share_table(Device& device, const std::string& key, const std::function<Bytes()>& make);

}  // namespace octile::cuda
