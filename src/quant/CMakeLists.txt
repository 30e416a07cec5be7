find_package(nlohmann_json CONFIG REQUIRED GLOBAL)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
octile_layer(quant ${sources} USES data engine PRIVATE nlohmann_json::nlohmann_json)
