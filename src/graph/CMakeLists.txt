find_package(Protobuf CONFIG REQUIRED GLOBAL)
find_package(ONNX CONFIG REQUIRED GLOBAL)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
octile_layer(graph ${sources} USES core PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf)
