find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/allocator\\.cpp$")
add_executable(octile ${sources})
set_target_properties(octile PROPERTIES UNITY_BUILD ${OCTILE_UNITY})
find_package(mimalloc CONFIG QUIET)
if(mimalloc_FOUND AND NOT OCTILE_SANITIZER)
  target_sources(octile PRIVATE allocator.cpp)
  target_link_libraries(octile PRIVATE mimalloc)
endif()
target_link_libraries(octile PRIVATE octile_pipeline CLI11::CLI11 nlohmann_json::nlohmann_json)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS OCTILE_VERSION="${PROJECT_VERSION}")
# These two hold the large header-only libraries and are slow to compile. Without any optimization, though, their copies
# of std::string's functions would serve the whole process, ONNX Runtime included.
set_source_files_properties(flags.cpp json.cpp PROPERTIES COMPILE_OPTIONS -O1)
