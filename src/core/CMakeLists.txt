# A library that is found later caches this as true. The second `make` would then add -pthread and compile all again.
set(THREADS_HAVE_PTHREAD_ARG FALSE)
find_package(Threads REQUIRED GLOBAL)
find_package(indicators CONFIG REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
octile_layer(core ${sources} PRIVATE Threads::Threads indicators::indicators ${CMAKE_DL_LIBS})
target_include_directories(octile_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
