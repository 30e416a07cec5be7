octile_test(train octile_pipeline octile_test_reference)
target_sources(train_test PRIVATE ../pipeline/job.cpp)
if(TARGET octile_trainer)
  add_dependencies(train_test octile_trainer)
endif()
target_compile_definitions(train_test PRIVATE
  OCTILE_INSTALL_TRAINER="${CMAKE_COMMAND} --install ${CMAKE_BINARY_DIR}/src/train/torch --component runtime"
  OCTILE_LIBTORCH="$<$<TARGET_EXISTS:octile_trainer>:${TORCH_INCLUDE_DIR}/..>"
  OCTILE_COMPILER="${CMAKE_CXX_COMPILER}")
