file(GLOB sources CONFIGURE_DEPENDS targets/*.cpp)
octile_layer(fuzz_targets ${sources} ../conformance/random_graph.cpp USES test_reference analysis train cpu
             PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf libzip::zip ZLIB::ZLIB)
target_compile_options(octile_fuzz_targets PRIVATE -O0)

octile_test(fuzz octile_fuzz_targets ONNX::onnx_proto protobuf::libprotobuf libzip::zip)

# Every build compiles the driver, so that it is checked, but only a sanitized one has libFuzzer to link it with.
add_library(fuzz_driver OBJECT driver/driver.cpp)
target_link_libraries(fuzz_driver PUBLIC octile_fuzz_targets)
if(OCTILE_SANITIZER STREQUAL "address")
  add_executable(octile-fuzz $<TARGET_OBJECTS:fuzz_driver>)
  target_link_libraries(octile-fuzz PRIVATE octile_fuzz_targets -fsanitize=fuzzer)
endif()
