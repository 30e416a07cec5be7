# What a back end needs, apart from the compiler, so that a plug-in links no ONNX code.
set(program_sources program.cpp arena.cpp backend.cpp)
octile_layer(program ${program_sources} USES core)

add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(ort)

octile_layer(devices devices.cpp USES program PRIVATE octile_cpu ${CMAKE_DL_LIBS})
target_compile_definitions(octile_devices PRIVATE OCTILE_LIBRARY_FOLDER="${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")

file(GLOB compiler_sources CONFIGURE_DEPENDS compiler/*.cpp)
octile_layer(engine engine.cpp engine_file.cpp session.cpp ${compiler_sources} USES devices graph)
target_link_libraries(octile_engine PUBLIC $<TARGET_NAME_IF_EXISTS:octile_ort>)
