# The scripts become strings in the library. Each gets the text of common.py, since a vendor's Python has no Octile.
foreach(tool common aimet htp rknn rtx)
  file(GLOB file scripts/*${tool}.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} text)
  string(REGEX MATCH "from common import [^\n]+\n" import "${text}")
  string(REPLACE "${import}" "${script_common}" script_${tool} "${text}")
endforeach()
configure_file(scripts/scripts.cpp.in scripts.cpp @ONLY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp vendors/*.cpp)
octile_layer(targets ${sources} ${CMAKE_CURRENT_BINARY_DIR}/scripts.cpp USES quant PRIVATE nlohmann_json::nlohmann_json)
