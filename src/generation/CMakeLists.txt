find_package(nlohmann_json CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
octile_layer(generation ${sources} USES engine PRIVATE nlohmann_json::nlohmann_json)
