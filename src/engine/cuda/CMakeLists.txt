file(GLOB plan_sources CONFIGURE_DEPENDS plan/*.cpp)
octile_layer(cuda_plan ${plan_sources} USES program)
# Each kernel's planner has its own Layout, lay_out and bind.
set_target_properties(octile_cuda_plan PROPERTIES UNITY_BUILD OFF)

# Sets `architectures` to the compute capabilities to build for; empty if the plug-in is not wanted.
set(OCTILE_CUDA_ARCHITECTURES "" CACHE STRING "Such as 86 or 75;80;90. Empty: the GPUs present, or all with OCTILE_CUDA=on")
set(architectures ${OCTILE_CUDA_ARCHITECTURES})
if(OCTILE_CUDA STREQUAL "off")
  return()
elseif(NOT architectures AND OCTILE_CUDA STREQUAL "on")
  set(architectures 75 80 90)
  # Blackwell runs the same source as Hopper's plain code, so it is assembled from that PTX, which saves compiling it.
  set(code_from_newest 100 120)
elseif(NOT architectures)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE found ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" architectures "${found}")
  list(TRANSFORM architectures REPLACE "\\." "")
  list(REMOVE_DUPLICATES architectures)
  list(FILTER architectures INCLUDE REGEX "^(75|[89].|1..)$")
endif()
find_program(OCTILE_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT architectures OR (NOT OCTILE_NVCC AND OCTILE_CUDA STREQUAL "auto"))
  message(STATUS "The CUDA back end is not built: it needs nvcc and a GPU of compute capability 7.5 or later")
  return()
elseif(NOT OCTILE_NVCC)
  message(FATAL_ERROR "OCTILE_CUDA=on needs nvcc. Put it on PATH, or set OCTILE_CUDA=off.")
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${OCTILE_NVCC})
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 20)
enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)

file(GLOB plugin_sources CONFIGURE_DEPENDS kernels/*.cu runtime/*.cpp)
add_library(octile_cuda MODULE ${plugin_sources})
target_link_libraries(octile_cuda PRIVATE octile_cuda_plan CUDA::cudart_static)
target_compile_options(octile_cuda PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_link_options(octile_cuda PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# Machine code for each architecture, and PTX of the last for cards that are newer still.
list(GET architectures -1 newest)
list(TRANSFORM architectures REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0" OUTPUT_VARIABLE code)
foreach(architecture ${code_from_newest})
  list(APPEND code -gencode=arch=compute_${newest},code=sm_${architecture})
endforeach()
list(FILTER plugin_sources INCLUDE REGEX "\\.cu$")
set_source_files_properties(${plugin_sources} PROPERTIES
  COMPILE_OPTIONS "${code};-gencode=arch=compute_${newest},code=compute_${newest}")
set(hopper_sources kernels/warpgroup_attention.cu kernels/warpgroup_float8.cu kernels/warpgroup_gated.cu
  kernels/warpgroup_levels.cu kernels/warpgroup_pair.cu kernels/warpgroup_reals.cu kernels/warpgroup_stem.cu)
if(90 IN_LIST architectures)
  set_source_files_properties(${hopper_sources} PROPERTIES
    COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
else()
  set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_DEFINITIONS OCTILE_WITHOUT_HOPPER)
endif()
