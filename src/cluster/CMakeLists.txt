octile_layer(cluster launch.cpp USES core)
add_subdirectory(mpi)
