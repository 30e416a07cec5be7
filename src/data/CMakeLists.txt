find_package(JPEG REQUIRED GLOBAL)
find_package(PNG REQUIRED GLOBAL)
find_package(ZLIB REQUIRED GLOBAL)
find_package(libzip CONFIG REQUIRED GLOBAL)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
octile_layer(data ${sources} USES core PRIVATE JPEG::JPEG PNG::PNG ZLIB::ZLIB libzip::zip Threads::Threads)
# Its loops are written for the vectorizer, which -O2 does not run on loops of unknown length.
set_source_files_properties(resize.cpp PROPERTIES COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-O3>)
