find_package(nlohmann_json CONFIG REQUIRED)

octile_test(analysis octile_pipeline octile_test_reference nlohmann_json::nlohmann_json)
target_sources(analysis_test PRIVATE ../pipeline/job.cpp)
