file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
octile_layer(pipeline ${sources} USES generation targets analysis train cluster)
