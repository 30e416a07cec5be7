file(GLOB sources CONFIGURE_DEPENDS *.cpp)
octile_layer(train ${sources} USES quant)

add_subdirectory(torch)
