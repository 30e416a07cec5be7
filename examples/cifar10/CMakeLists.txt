if(NOT TARGET octile_libtorch)
  return()
endif()
add_executable(octile_cifar10 vgg.cpp)
set_target_properties(octile_cifar10 PROPERTIES OUTPUT_NAME cifar10-example)
# LibTorch and Octile do the work, and LibTorch's templates compile in half the time without optimization.
target_compile_options(octile_cifar10 PRIVATE -O0)
target_include_directories(octile_cifar10 SYSTEM PRIVATE $<TARGET_PROPERTY:octile_libtorch,INTERFACE_INCLUDE_DIRECTORIES>)
# By flags, because CMake warns if two folders of libraries both hold protobuf.
get_filename_component(torch_folder ${torch_cpu_LIBRARY} DIRECTORY)
target_link_libraries(octile_cifar10 PRIVATE octile::octile Threads::Threads
  -Wl,${torch_cpu_LIBRARY},${c10_LIBRARY},-rpath,${torch_folder},--allow-shlib-undefined)
add_dependencies(octile_plugins octile_cifar10)
