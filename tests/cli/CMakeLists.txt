find_package(nlohmann_json CONFIG REQUIRED)

octile_test(cli octile_pipeline nlohmann_json::nlohmann_json)
add_dependencies(cli_test octile)
target_compile_definitions(cli_test PRIVATE OCTILE_PROGRAM="$<TARGET_FILE:octile>")
