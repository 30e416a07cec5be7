octile_layer(cpu cpu_backend.cpp USES program)
