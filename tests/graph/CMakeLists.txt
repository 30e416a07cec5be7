octile_test(graph octile_test_reference ONNX::onnx_proto protobuf::libprotobuf)
