# The MPI plug-in. It needs only two of Octile's headers, so it also builds alone, against any MPI. See
# docs/training.md.
cmake_minimum_required(VERSION 3.21)
project(octile_mpi LANGUAGES CXX)

add_library(octile_mpi_library INTERFACE)
if(OCTILE_PLUGIN_PREFIX AND EXISTS ${OCTILE_PLUGIN_PREFIX}/include/mpi.h)
  # FindMPI would ask this prefix's compiler wrapper, which names a compiler that is not installed with it.
  target_include_directories(octile_mpi_library SYSTEM INTERFACE ${OCTILE_PLUGIN_PREFIX}/include)
  target_link_libraries(octile_mpi_library INTERFACE ${OCTILE_PLUGIN_PREFIX}/lib/libmpi.so)
  target_compile_definitions(octile_mpi_library INTERFACE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
elseif(PROJECT_IS_TOP_LEVEL)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  target_link_libraries(octile_mpi_library INTERFACE MPI::MPI_CXX)
else()
  message(STATUS "The MPI plug-in is not built: there is no mpi.h under OCTILE_PLUGIN_PREFIX")
  return()
endif()

add_library(octile_mpi MODULE mpi_collective.cpp)
target_compile_features(octile_mpi PRIVATE cxx_std_20)
target_include_directories(octile_mpi PRIVATE ${PROJECT_SOURCE_DIR}/../.. ${PROJECT_SOURCE_DIR}/../../../include)
target_link_libraries(octile_mpi PRIVATE octile_mpi_library)
if(TARGET octile_plugins)
  add_dependencies(octile_plugins octile_mpi)
endif()
