# Apart from the other support code, so that only the tests that need protobuf and ONNX Runtime's own API wait for them.
octile_layer(test_reference reference.cpp USES test_support ort
             PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf onnxruntime::onnxruntime)
target_compile_options(octile_test_reference PRIVATE -O0)
