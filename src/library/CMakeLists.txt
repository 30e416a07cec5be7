# liboctile.so: every layer, of which only what include/octile declares can be linked to.
add_library(octile_library SHARED version.cpp)
add_library(octile::octile ALIAS octile_library)
# Source code keeps working with later releases, but options gain fields, so each minor release is another binary.
set_target_properties(octile_library PROPERTIES OUTPUT_NAME octile EXPORT_NAME octile VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_compile_features(octile_library PUBLIC cxx_std_20)
target_compile_definitions(octile_library PRIVATE OCTILE_VERSION="${PROJECT_VERSION}")
target_include_directories(octile_library PUBLIC $<BUILD_INTERFACE:${OCTILE_ROOT}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(octile_library PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,octile_pipeline,octile_generation,octile_engine,octile_core>)
set_target_properties(octile_library PROPERTIES LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,octile_pipeline,octile_generation,octile_engine,octile_core")
target_link_options(octile_library PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# A linker from conda looks for a library's own needs only under its sysroot.
foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
  target_link_options(octile_library INTERFACE "$<BUILD_INTERFACE:LINKER:-rpath-link,${prefix}/lib>")
endforeach()
