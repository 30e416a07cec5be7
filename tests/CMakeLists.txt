find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

add_custom_target(octile_tests)

# octile_test(NAME layers...) builds the current folder's sources into NAME_test.
function(octile_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name}_test ${sources})
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests/bin)
  # Test code compiles in half the time without optimization, and the library does the heavy work.
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE octile_test_support ${ARGN} GTest::gtest_main)
  add_dependencies(octile_tests ${name}_test)
  # One CTest entry per test, so that the summary counts them and names those that skipped.
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt */*/CMakeLists.txt)
foreach(folder ${folders})
  get_filename_component(folder ${folder} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
