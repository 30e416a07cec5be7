find_package(nlohmann_json CONFIG REQUIRED)

# The report's page, style and script become strings in the library, so that it needs no files at run time.
foreach(part html css js)
  set(file ${CMAKE_CURRENT_SOURCE_DIR}/report/report.${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} report_${part})
endforeach()
configure_file(report/page.cpp.in page.cpp @ONLY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
octile_layer(analysis ${sources} ${CMAKE_CURRENT_BINARY_DIR}/page.cpp USES targets PRIVATE nlohmann_json::nlohmann_json)
