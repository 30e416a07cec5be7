# The trainer. It also builds alone, with nothing but a C++20 compiler and a LibTorch:
#   cmake -S src/train/torch -B build/trainer -DOCTILE_PLUGIN_PREFIX=FOLDER && cmake --build build/trainer
# FOLDER holds LibTorch's include/ and lib/: a conda environment, an unpacked LibTorch, or pip's torch/.

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.25)
  project(octile_trainer LANGUAGES CXX)
  include(../../../cmake/layers.cmake)
  set(missing FATAL_ERROR)
  set(shared core/error.cpp core/tensor.cpp core/tensors.cpp graph/graph.cpp graph/window.cpp train/wire.cpp)
  list(TRANSFORM shared PREPEND ${OCTILE_ROOT}/src/)
  octile_layer(train ${shared})
  set(shared_library octile_train)
else()
  set(missing STATUS)
  # Only the archives: the libraries that they could need, such as protobuf, must stay out of LibTorch's process.
  set(shared_library $<TARGET_FILE:octile_train> $<TARGET_FILE:octile_graph> $<TARGET_FILE:octile_core>)
endif()

# TorchConfig.cmake is not used: it needs protobuf's, MKL's and nvcc's own packages, which pip's LibTorch lacks.
find_path(TORCH_INCLUDE_DIR ATen/core/Tensor.h HINTS ${OCTILE_PLUGIN_PREFIX}/include)
foreach(library torch_cpu c10 torch_cuda c10_cuda)
  find_library(${library}_LIBRARY ${library} HINTS ${OCTILE_PLUGIN_PREFIX}/lib)
endforeach()
if(NOT TORCH_INCLUDE_DIR OR NOT torch_cpu_LIBRARY)
  message(${missing} "The trainer is not built: OCTILE_PLUGIN_PREFIX holds no LibTorch. 'make plugins' installs one")
  return()
endif()

add_library(octile_libtorch INTERFACE)
target_include_directories(octile_libtorch SYSTEM INTERFACE ${TORCH_INCLUDE_DIR} ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
target_link_libraries(octile_libtorch INTERFACE ${torch_cpu_LIBRARY} ${c10_LIBRARY})
target_link_options(octile_libtorch INTERFACE LINKER:--allow-shlib-undefined)

add_executable(octile_trainer main.cpp interpreter.cpp learner.cpp rules_layers.cpp rules_tensors.cpp)
set_target_properties(octile_trainer PROPERTIES OUTPUT_NAME octile-trainer RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
target_include_directories(octile_trainer PRIVATE ${OCTILE_ROOT}/include ${OCTILE_ROOT}/src)
target_link_libraries(octile_trainer PRIVATE ${shared_library} octile_libtorch)
# LibTorch does all the work, and its headers take twice as long to compile with optimization.
target_compile_options(octile_trainer PRIVATE -O0)
add_dependencies(octile_trainer octile_train)
add_dependencies(octile_plugins octile_trainer)

if(torch_cuda_LIBRARY)
  find_package(CUDAToolkit REQUIRED)
  target_sources(octile_trainer PRIVATE gpu.cpp)
  target_link_libraries(octile_trainer PRIVATE ${torch_cuda_LIBRARY} ${c10_cuda_LIBRARY} CUDA::cudart)
else()
  target_sources(octile_trainer PRIVATE no_gpu.cpp)
endif()
