# simd/ is compiled once for each instruction set. It is always optimized, because it relies on inlining; its integers
# wrap around, and it says itself where a multiplication and an addition may be fused.
set(OCTILE_SIMD_OPTIONS -O2 -fwrapv -ffp-contract=off -fno-math-errno CACHE INTERNAL "")
set(simd_sources)
macro(octile_simd source)
  list(APPEND simd_sources simd/${source})
  set_source_files_properties(simd/${source} PROPERTIES COMPILE_OPTIONS "${OCTILE_SIMD_OPTIONS};${ARGN}")
endmacro()

octile_simd(portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  octile_simd(avx2.cpp -mavx2 -mfma -mf16c)
  octile_simd(avx2_chains.cpp -mavx2 -mfma -mf16c)
  octile_simd(avx_vnni.cpp -mavx2 -mfma -mf16c -mavxvnni)
  octile_simd(avx512.cpp -mfma -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  octile_simd(amx.cpp -mamx-tile -mamx-int8 -mamx-bf16)
endif()

find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
octile_layer(cpu ${sources} ${simd_sources} USES program PRIVATE Threads::Threads)
