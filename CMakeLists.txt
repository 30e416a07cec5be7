cmake_minimum_required(VERSION 3.25)
project(octile VERSION 0.1.0 LANGUAGES CXX)

option(OCTILE_TESTS "Build the tests" ON)
option(OCTILE_WERROR "Treat compiler warnings as errors" OFF)
set(OCTILE_CUDA "auto" CACHE STRING "Build the CUDA plug-in: auto (if nvcc and a GPU are present), on or off")

include(cmake/layers.cmake)

add_subdirectory(src/core)
add_subdirectory(src/graph)
add_subdirectory(src/data)
add_subdirectory(src/engine)
add_subdirectory(src/quant)
add_subdirectory(src/targets)
add_subdirectory(src/pipeline)
add_subdirectory(src/cli)

if(OCTILE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
