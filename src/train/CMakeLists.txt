file(GLOB sources CONFIGURE_DEPENDS *.cpp)
octile_layer(train ${sources} USES quant)

add_subdirectory(torch)
if(TARGET octile_libtorch AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/distributed/CMakeLists.txt)
  add_subdirectory(distributed)
endif()
