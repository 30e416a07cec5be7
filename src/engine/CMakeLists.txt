# What a back end needs, apart from the compiler, so that a plug-in links no ONNX code.
set(program_sources program.cpp arena.cpp backend.cpp packed_weights.cpp)
octile_layer(program ${program_sources} USES core)

add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(ort)

octile_layer(devices devices.cpp USES program PRIVATE octile_cpu)

file(GLOB compiler_sources CONFIGURE_DEPENDS compiler/*.cpp)
file(GLOB runtime_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
list(REMOVE_ITEM runtime_sources ${program_sources} devices.cpp)
octile_layer(engine ${runtime_sources} ${compiler_sources} USES devices graph ort)

# Nothing links the plug-in, but whatever opens devices expects it to be built.
if(TARGET octile_cuda)
  add_dependencies(octile_devices octile_cuda)
endif()
