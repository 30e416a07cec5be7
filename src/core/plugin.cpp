#include "core/plugin.h"

#include <dlfcn.h>
#include <link.h>

namespace octile {
namespace {

/// The folder of the program or shared library that this code is linked into.
std::filesystem::path own_folder() {
  Dl_info symbol{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_folder), &symbol, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  const bool is_library = object != nullptr && *object->l_name != '\0';
  std::error_code ignored;
  return std::filesystem::canonical(is_library ? object->l_name : "/proc/self/exe", ignored).parent_path();
}

// Found at load time, because the library's name may be relative to a working directory that changes later.
const std::filesystem::path kOwnFolder = own_folder();

}  // namespace

std::filesystem::path find_plugin(std::string_view name) {
  if (kOwnFolder.empty()) return {};
  std::error_code ignored;
  // From bin/ or lib/, and from the build's tests/bin/.
  for (const char* folder : {"../lib", "../../lib"}) {
    if (std::filesystem::exists(kOwnFolder / folder / name, ignored)) return kOwnFolder / folder / name;
  }
  return {};
}

PluginEntry load_plugin(const std::filesystem::path& file, const char* symbol) {
  void* plugin = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* address = plugin ? dlsym(plugin, symbol) : nullptr;
  return {address, address ? "" : dlerror()};
}

}  // namespace octile
