cmake_minimum_required(VERSION 3.21)
project(quantize_and_run LANGUAGES CXX)

if(NOT TARGET octile::octile)  # Octile's own build has it already.
  find_package(octile 0.1 REQUIRED)
endif()

add_executable(quantize-and-run quantize_and_run.cpp)
target_link_libraries(quantize-and-run PRIVATE octile::octile)
