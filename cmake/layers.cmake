# Settings shared by every target, and the function that declares a layer.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)
get_filename_component(OCTILE_ROOT ${CMAKE_CURRENT_LIST_DIR} DIRECTORY)

# Designated initializers leave fields at their defaults on purpose.
set(OCTILE_WARNINGS -Wall -Wextra -Wshadow=local -Wno-missing-field-initializers)
if(OCTILE_WERROR)
  list(APPEND OCTILE_WARNINGS -Werror)
endif()
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(REMOVE_ITEM OCTILE_WARNINGS -Wshadow=local)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${OCTILE_WARNINGS};-fno-semantic-interposition>")

# Most of the compiler's time goes into the standard library's templates, which files that are compiled together share.
# So the names that a layer's files keep to themselves must differ. Lint sees each file alone.
option(OCTILE_UNITY "Compile each layer's files in groups" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)

# Each optional plug-in that can be built adds itself to this target.
add_custom_target(octile_plugins)

# octile_layer(NAME SOURCES... [USES layers...] [PRIVATE third-party targets...]) makes the library octile_NAME.
function(octile_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "USES;PRIVATE")
  add_library(octile_${name} STATIC ${arg_UNPARSED_ARGUMENTS})
  set_target_properties(octile_${name} PROPERTIES UNITY_BUILD ${OCTILE_UNITY})
  target_include_directories(octile_${name} PUBLIC ${OCTILE_ROOT}/include ${OCTILE_ROOT}/src)
  list(TRANSFORM arg_USES PREPEND octile_)
  target_link_libraries(octile_${name} PUBLIC ${arg_USES} PRIVATE ${arg_PRIVATE})
endfunction()
