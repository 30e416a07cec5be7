file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
octile_layer(pipeline ${sources} USES targets analysis train cluster)
