find_package(nlohmann_json CONFIG REQUIRED)

octile_test(cli octile_pipeline nlohmann_json::nlohmann_json)
add_dependencies(cli_test octile)
target_compile_definitions(cli_test PRIVATE OCTILE_PROGRAM="$<TARGET_FILE:octile>")

add_library(octile_faults MODULE faults/faults.cpp)
set_target_properties(octile_faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests/bin)
target_link_libraries(octile_faults PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(cli_test octile_faults)
target_compile_definitions(cli_test PRIVATE OCTILE_FAULTS="$<TARGET_FILE:octile_faults>")
