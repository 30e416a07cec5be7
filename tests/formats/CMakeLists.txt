octile_test(formats octile_pipeline)
if(TARGET octile_trainer)
  add_dependencies(formats_test octile_trainer)
endif()
