# find_package(octile) gives the targets octile::octile, the library, and octile::program.

include(${CMAKE_CURRENT_LIST_DIR}/octile-targets.cmake)

if(NOT TARGET octile::program)
  get_filename_component(_octile_prefix ${CMAKE_CURRENT_LIST_DIR}/../../.. ABSOLUTE)
  add_executable(octile::program IMPORTED)
  set_target_properties(octile::program PROPERTIES IMPORTED_LOCATION ${_octile_prefix}/bin/octile)

  # A program can hold only one libstdc++, so it gets the newer of its compiler's and the one that Octile came with.
  file(GLOB _octile_runtime ${_octile_prefix}/lib/octile/libstdc++.so.6.*)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.so OUTPUT_VARIABLE _octile_own
    OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  get_filename_component(_octile_own "${_octile_own}" REALPATH)
  string(REGEX MATCH "[0-9]+$" _octile_own "${_octile_own}")
  string(REGEX MATCH "[0-9]+$" _octile_bundled "${_octile_runtime}")
  if(_octile_runtime AND NOT _octile_own GREATER_EQUAL _octile_bundled)
    # Linkers drop a library that a program does not call itself, and the system's would then be loaded first.
    set_property(TARGET octile::octile APPEND PROPERTY INTERFACE_LINK_LIBRARIES -Wl,--push-state,--no-as-needed
      ${_octile_runtime} ${_octile_prefix}/lib/octile/libgcc_s.so.1 -Wl,--pop-state)
  endif()
endif()
