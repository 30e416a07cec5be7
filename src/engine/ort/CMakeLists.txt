find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
add_library(onnxruntime::onnxruntime SHARED IMPORTED GLOBAL)
set_target_properties(onnxruntime::onnxruntime PROPERTIES IMPORTED_LOCATION ${ONNXRUNTIME_LIBRARY}
  INTERFACE_INCLUDE_DIRECTORIES ${ONNXRUNTIME_INCLUDE_DIR})
add_library(octile_runtime_headers INTERFACE)
target_include_directories(octile_runtime_headers SYSTEM INTERFACE ${ONNXRUNTIME_INCLUDE_DIR})

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
octile_layer(ort ${sources} USES graph PRIVATE octile_runtime_headers)

# Whatever links the fallback gets Octile's own ONNX Runtime, unless it says that it runs inside another.
octile_layer(own_runtime own/runtime.cpp PRIVATE onnxruntime::onnxruntime)
target_link_libraries(octile_ort INTERFACE $<$<NOT:$<BOOL:$<TARGET_PROPERTY:OCTILE_IS_HOSTED>>>:octile_own_runtime>)
