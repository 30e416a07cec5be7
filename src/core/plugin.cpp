#include "core/plugin.h"

#include <dlfcn.h>

namespace octile {

std::filesystem::path find_plugin(std::string_view name) {
  std::error_code ignored;
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  for (const std::filesystem::path& folder :
       {program / "../lib", program / "../../lib", std::filesystem::path(OCTILE_LIBRARY_FOLDER)}) {
    if (folder.is_absolute() && std::filesystem::exists(folder / name, ignored)) return folder / name;
  }
  return {};
}

PluginEntry load_plugin(const std::filesystem::path& file, const char* symbol) {
  void* plugin = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* address = plugin ? dlsym(plugin, symbol) : nullptr;
  return {address, address ? "" : dlerror()};
}

}  // namespace octile
