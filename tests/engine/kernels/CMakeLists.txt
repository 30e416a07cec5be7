octile_test(kernels octile_cpu octile_devices)
set_source_files_properties(oracle.cpp generation_oracle.cpp test_program.cpp PROPERTIES COMPILE_OPTIONS -O2)

# The kernels that few machines can run, compiled again under other names against a software model of their instructions.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(simd ${OCTILE_ROOT}/src/engine/cpu/simd)
  add_library(modelled_kernels OBJECT ${simd}/amx.cpp ${simd}/avx512.cpp ${simd}/avx_vnni.cpp)
  target_link_libraries(modelled_kernels PRIVATE octile_program)
  target_include_directories(modelled_kernels SYSTEM PRIVATE model)
  target_compile_options(modelled_kernels PRIVATE ${OCTILE_SIMD_OPTIONS} -Wno-psabi)
  set_target_properties(modelled_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  foreach(table AmxTiles AmxBrainFloats Avx512Vectors Avx512Shorts Avx512Bytes Avx512Packed AvxVnniShorts AvxVnniBytes
      AvxVnniPacked)
    target_compile_definitions(modelled_kernels PRIVATE k${table}=kModelled${table})
  endforeach()
  target_link_libraries(kernels_test PRIVATE modelled_kernels)
endif()
