file(GLOB sources CONFIGURE_DEPENDS *.cpp vendors/*.cpp)
octile_layer(targets ${sources} USES quant PRIVATE nlohmann_json::nlohmann_json)
