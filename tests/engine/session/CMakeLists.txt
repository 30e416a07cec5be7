octile_test(session octile_test_reference octile_engine octile_cpu)
# The mock device computes with the kernels' oracle.
target_sources(session_test PRIVATE ../kernels/oracle.cpp ../kernels/generation_oracle.cpp)
set_source_files_properties(../kernels/oracle.cpp ../kernels/generation_oracle.cpp
  PROPERTIES COMPILE_OPTIONS -O2)
