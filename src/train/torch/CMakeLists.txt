# The trainer. An installed Octile holds no LibTorch, but these sources and trainer.py, which builds them for the user's.

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS sources.txt)
file(STRINGS sources.txt sources REGEX "^src/")
file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${OCTILE_ROOT} ${OCTILE_ROOT}/include/octile/*.h ${OCTILE_ROOT}/src/core/*.h
  ${OCTILE_ROOT}/src/graph/*.h ${OCTILE_ROOT}/src/train/*.h *.h)
set(others gpu.cpp no_gpu.cpp sources.txt fallback/format)
list(TRANSFORM others PREPEND src/train/torch/)
foreach(file ${sources} ${headers} ${others})
  get_filename_component(folder ${file} DIRECTORY)
  install(FILES ${OCTILE_ROOT}/${file} DESTINATION share/octile/trainer/${folder} COMPONENT runtime)
endforeach()
install(PROGRAMS ${OCTILE_ROOT}/python/octile/trainer.py DESTINATION share/octile/trainer/python/octile COMPONENT runtime)

# TorchConfig.cmake is not used: it needs protobuf's, MKL's and nvcc's own packages, which pip's LibTorch lacks.
find_path(TORCH_INCLUDE_DIR ATen/core/Tensor.h HINTS ${OCTILE_PLUGIN_PREFIX}/include)
foreach(library torch_cpu c10 torch_cuda c10_cuda)
  find_library(${library}_LIBRARY ${library} HINTS ${OCTILE_PLUGIN_PREFIX}/lib)
endforeach()
if(NOT TORCH_INCLUDE_DIR OR NOT torch_cpu_LIBRARY)
  message(STATUS "The trainer is not built: OCTILE_PLUGIN_PREFIX holds no LibTorch. 'make plugins' installs one")
  return()
endif()

add_library(octile_libtorch INTERFACE)
target_include_directories(octile_libtorch SYSTEM INTERFACE ${TORCH_INCLUDE_DIR} ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
target_link_libraries(octile_libtorch INTERFACE ${torch_cpu_LIBRARY} ${c10_LIBRARY})
target_link_options(octile_libtorch INTERFACE LINKER:--allow-shlib-undefined)

list(TRANSFORM sources PREPEND ${OCTILE_ROOT}/)
add_executable(octile_trainer ${sources})
set_target_properties(octile_trainer PROPERTIES OUTPUT_NAME octile-trainer RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
target_include_directories(octile_trainer PRIVATE ${OCTILE_ROOT}/include ${OCTILE_ROOT}/src)
# None of the layers: the libraries that they need, such as protobuf, must stay out of LibTorch's process.
target_link_libraries(octile_trainer PRIVATE octile_libtorch)
# LibTorch does all the work, and its headers take twice as long to compile with optimization.
target_compile_options(octile_trainer PRIVATE -O0)
add_dependencies(octile_plugins octile_trainer)

if(torch_cuda_LIBRARY)
  find_package(CUDAToolkit REQUIRED)
  target_sources(octile_trainer PRIVATE gpu.cpp)
  target_link_libraries(octile_trainer PRIVATE ${torch_cuda_LIBRARY} ${c10_cuda_LIBRARY} CUDA::cudart)
else()
  target_sources(octile_trainer PRIVATE no_gpu.cpp)
endif()
