if(NOT LOCKSTEP_APPS)
  return()
endif()

set(slow_cases Slow*)
lockstep_test(training_test *.cpp)
target_link_libraries(training_test PRIVATE ${app_libraries} lockstep)
add_dependencies(training_test lockstep_command toy_ddp)
