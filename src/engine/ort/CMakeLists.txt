find_package(onnxruntime CONFIG REQUIRED GLOBAL)

octile_layer(ort ort_session.cpp USES graph PRIVATE onnxruntime::onnxruntime)
# Packages put the headers either in the include folder that the target names or in this one below it.
get_target_property(ort_include onnxruntime::onnxruntime INTERFACE_INCLUDE_DIRECTORIES)
target_include_directories(octile_ort SYSTEM PRIVATE ${ort_include}/core/session)
