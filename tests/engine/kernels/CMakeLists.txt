octile_test(kernels octile_cpu octile_devices)
set_source_files_properties(oracle.cpp test_program.cpp PROPERTIES COMPILE_OPTIONS -O2)
