file(GLOB sources CONFIGURE_DEPENDS *.cpp)
octile_layer(pipeline ${sources} USES data engine)
target_link_libraries(octile_pipeline PUBLIC $<TARGET_NAME_IF_EXISTS:octile_quant> $<TARGET_NAME_IF_EXISTS:octile_targets>)
