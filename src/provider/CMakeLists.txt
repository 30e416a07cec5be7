# liboctile_ort.so: the engine as an execution provider. It links no ONNX Runtime, and uses that of its host.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(octile_provider MODULE ${sources})
set_target_properties(octile_provider PROPERTIES OUTPUT_NAME octile_ort OCTILE_IS_HOSTED ON UNITY_BUILD ${OCTILE_UNITY}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_compile_definitions(octile_provider PRIVATE OCTILE_VERSION="${PROJECT_VERSION}")
target_link_libraries(octile_provider PRIVATE octile_engine octile_runtime_headers nlohmann_json::nlohmann_json)
# The host unloads it on request, which ONNX's and CUDA's static objects would not survive.
target_link_options(octile_provider PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  LINKER:-z,nodelete)
