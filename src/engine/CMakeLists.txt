# What a back end needs, apart from the compiler, so that a plug-in links no ONNX code.
set(program_sources program.cpp arena.cpp backend.cpp)
octile_layer(program ${program_sources} USES core)

add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(ort)

octile_layer(devices devices.cpp USES program PRIVATE octile_cpu ${CMAKE_DL_LIBS})
target_compile_definitions(octile_devices PRIVATE OCTILE_LIBRARY_FOLDER="${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")

file(GLOB compiler_sources CONFIGURE_DEPENDS compiler/*.cpp)
set(runtime_sources builder.cpp engine.cpp engine_file.cpp layers.cpp runner.cpp session.cpp timing.cpp)
octile_layer(engine ${runtime_sources} ${compiler_sources} USES devices graph ort)

# Nothing links the plug-in, but whatever opens devices expects it to be built.
if(TARGET octile_cuda)
  add_dependencies(octile_devices octile_cuda)
endif()
