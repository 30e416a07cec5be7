# Turns a Clang build into a sanitized one. tests/fuzz/sanitizers.mk passes this file as CMAKE_PROJECT_octile_INCLUDE,
# with OCTILE_SANITIZER set to address (which adds UBSan and the fuzzer) or thread.

if(OCTILE_SANITIZER STREQUAL "address")
  # The checks that are left out double the time to compile, and ASan sees most of what they would.
  set(sanitize -fsanitize=address,undefined -fno-sanitize=null,vptr,object-size,function,pointer-overflow
               -fno-sanitize-recover=all)
  # Standard containers check their indices, and Abseil's keep the layout that the installed protobuf expects.
  add_compile_definitions(_GLIBCXX_ASSERTIONS NDEBUG_SANITIZER)
  set(optimize -O1)
elseif(OCTILE_SANITIZER STREQUAL "thread")
  set(sanitize -fsanitize=thread)
  set(optimize -O0)
else()
  message(FATAL_ERROR "OCTILE_SANITIZER must be address or thread.")
endif()
add_compile_options(${sanitize} ${optimize} -gline-tables-only -fno-omit-frame-pointer)
add_link_options(${sanitize})

# The sources that steer the fuzzer. Counting branches elsewhere would only slow the tests down.
set(OCTILE_FUZZED_SOURCES
    "/src/(data|graph|engine/compiler)/|/(text|tensors|engine_file|plan|statistics|calibration_cache|trtexec|checkpoint|json_limits|rules|learned|qdq_writer|calibrators)[a-z_]*\\.cpp$")

function(octile_sanitize_target target)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  list(LENGTH sources count)
  if(count GREATER 2)
    target_precompile_headers(${target} PRIVATE <algorithm> <cmath> <filesystem> <format> <functional> <map> <mutex>
      <numeric> <optional> <ranges> <set> <span> <unordered_map> <unordered_set> <variant> <vector>)
    if(target MATCHES "_test$")
      target_precompile_headers(${target} PRIVATE <gtest/gtest.h>)
    endif()
  endif()
  foreach(source ${sources})
    get_filename_component(source ${source} ABSOLUTE BASE_DIR ${folder})
    get_source_file_property(own_options ${source} TARGET_DIRECTORY ${target} COMPILE_OPTIONS)
    if(OCTILE_SANITIZER STREQUAL "thread" AND source MATCHES "/src/graph/onnx/")
      # TSan adds a member to each protobuf message, which the installed libraries do not have.
      set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES
                                  COMPILE_FLAGS -fno-sanitize=thread SKIP_PRECOMPILE_HEADERS ON)
    elseif(own_options)
      set_property(SOURCE ${source} TARGET_DIRECTORY ${target} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
    elseif(OCTILE_SANITIZER STREQUAL "address" AND source MATCHES "${OCTILE_FUZZED_SOURCES}")
      set_property(SOURCE ${source} TARGET_DIRECTORY ${target} PROPERTY COMPILE_FLAGS
                   -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp)
    endif()
  endforeach()
endfunction()

function(octile_sanitize_folder folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    get_target_property(type ${target} TYPE)
    if(NOT type MATCHES "UTILITY|INTERFACE")
      octile_sanitize_target(${target})
    endif()
  endforeach()
  get_directory_property(folders DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(inner ${folders})
    octile_sanitize_folder(${inner})
  endforeach()
endfunction()

cmake_language(DEFER CALL octile_sanitize_folder ${CMAKE_SOURCE_DIR})
