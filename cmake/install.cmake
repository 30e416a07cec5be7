# What `cmake --install`, the tarball and the wheel hold. docs/install.md shows the layout.

# Installed files first point at the libraries where they were found, which is how the bundling finds them too.
function(octile_install target folder component)
  # Otherwise CMake reserves room in the built file with empty entries, which load libraries from the working folder.
  set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON INSTALL_RPATH "${compiler_libraries}"
    BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS ${target} ${ARGN} DESTINATION ${folder} COMPONENT ${component})
endfunction()
# CMake leaves out the folders that the compiler searches by itself, and an environment's is one of them.
if(OCTILE_ENVIRONMENT)
  set(compiler_libraries ${environment}/lib)
endif()

# The bundling changes what was installed, which must therefore not pass for being up to date.
install(CODE "set(ENV{CMAKE_INSTALL_ALWAYS} 1)" ALL_COMPONENTS)
octile_install(octile bin runtime)
octile_install(octile_provider lib runtime)
if(TARGET octile_cuda)
  octile_install(octile_cuda lib runtime)
endif()
install(FILES LICENSE DESTINATION share/octile/licenses COMPONENT runtime)

if(SKBUILD)
  octile_install(octile_extension lib runtime)
  set(cxx_runtime private)
else()
  octile_install(octile_library lib development EXPORT octile)
  install(DIRECTORY include/octile DESTINATION include COMPONENT development)
  install(EXPORT octile NAMESPACE octile:: FILE octile-targets.cmake DESTINATION lib/cmake/octile COMPONENT development)
  include(CMakePackageConfigHelpers)
  write_basic_package_version_file(octile-config-version.cmake COMPATIBILITY AnyNewerVersion)
  install(FILES cmake/octile-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/octile-config-version.cmake
    DESTINATION lib/cmake/octile COMPONENT development)
  set(cxx_runtime shared)
endif()

if(OCTILE_ENVIRONMENT)
  install(CODE "
    execute_process(COMMAND [[${PROJECT_SOURCE_DIR}/scripts/bundle-libraries.sh]] [[${environment}]] ${cxx_runtime}
      \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}\" COMMAND_ERROR_IS_FATAL ANY)" COMPONENT runtime)
endif()

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME octile-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
include(CPack)
