if(NOT LOCKSTEP_APPS)
  return()
endif()

set(slow_cases Fuzz.TokenizerFiles:Fuzz.ModelFolder)
lockstep_test(gpt_test *_test.cpp)
target_link_libraries(gpt_test PRIVATE ${app_libraries} lockstep)
add_dependencies(gpt_test lockstep_command)

add_executable(gpt_probe probe.cpp)
target_link_libraries(gpt_probe PRIVATE ${app_libraries} lockstep)
