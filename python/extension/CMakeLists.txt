find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Debian's pyconfig.h includes another from /usr/include, which the environment's compiler does not search.
add_compile_options(-idirafter/usr/include)
nanobind_add_module(octile_extension STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN octile arrays.cpp module.cpp)
get_target_property(nanobind_library octile_extension LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
target_compile_options(${nanobind_library} PRIVATE -w)
set_target_properties(octile_extension PROPERTIES OUTPUT_NAME _engine)
target_link_libraries(octile_extension PRIVATE octile_generation octile_data)
target_link_options(octile_extension PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
