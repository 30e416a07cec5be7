add_executable(write_random_graphs main.cpp ../random_graph.cpp)
set_target_properties(write_random_graphs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests/bin)
target_compile_options(write_random_graphs PRIVATE -O0)
target_link_libraries(write_random_graphs PRIVATE octile_test_support)
