# What a back end needs, apart from the compiler, so that a plug-in links no ONNX code.
set(program_sources program.cpp arena.cpp backend.cpp)
octile_layer(program ${program_sources} USES core)

add_subdirectory(cpu)
add_subdirectory(ort)
