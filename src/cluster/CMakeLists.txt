octile_layer(cluster launch.cpp relay.cpp USES core)
configure_file(relay.py ${CMAKE_BINARY_DIR}/share/octile/relay.py COPYONLY)
install(FILES relay.py DESTINATION share/octile COMPONENT runtime)
add_subdirectory(mpi)
