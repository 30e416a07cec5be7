find_package(onnxruntime CONFIG REQUIRED GLOBAL)
# Packages put the headers either in the folder that the target names or in this one below it.
get_target_property(ort_include onnxruntime::onnxruntime INTERFACE_INCLUDE_DIRECTORIES)
if(EXISTS ${ort_include}/core/session)
  target_include_directories(onnxruntime::onnxruntime INTERFACE ${ort_include}/core/session)
endif()

octile_layer(ort ort_session.cpp preparation.cpp USES graph PRIVATE onnxruntime::onnxruntime)
