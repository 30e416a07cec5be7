file(GLOB sources CONFIGURE_DEPENDS *.cpp)
octile_layer(pipeline ${sources} USES targets)
target_link_libraries(octile_pipeline PUBLIC $<TARGET_NAME_IF_EXISTS:octile_analysis>
  $<TARGET_NAME_IF_EXISTS:octile_train> $<TARGET_NAME_IF_EXISTS:octile_cluster>)
