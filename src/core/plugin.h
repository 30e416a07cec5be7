#pragma once

// Plug-ins hold the code that needs CUDA, LibTorch or MPI, so that the program starts without them.

#include <filesystem>
#include <string>
#include <string_view>

namespace octile {

/// The file `name` in Octile's own lib/ folder; empty if it is not there. The working directory is never
/// searched, as it must not choose the code that runs.
std::filesystem::path find_plugin(std::string_view name);

struct PluginEntry {
  void* address = nullptr;
  std::string failure;  ///< Why `address` is null.
};

/// The function `symbol` of a plug-in. It is never unloaded, because the libraries inside register exit handlers.
PluginEntry load_plugin(const std::filesystem::path& file, const char* symbol);

}  // namespace octile
