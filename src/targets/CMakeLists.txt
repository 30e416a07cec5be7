file(GLOB sources CONFIGURE_DEPENDS *.cpp)
octile_layer(targets ${sources} USES quant)
