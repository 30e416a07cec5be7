add_library(octile_test_operators MODULE library/twice.cpp)
target_link_libraries(octile_test_operators PRIVATE onnxruntime::onnxruntime)
target_compile_options(octile_test_operators PRIVATE -O0)

octile_test(ort octile_test_reference)
add_dependencies(ort_test octile_test_operators)
target_compile_definitions(ort_test PRIVATE OCTILE_TEST_OPERATORS="$<TARGET_FILE:octile_test_operators>")
