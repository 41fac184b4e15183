if(NOT LOCKSTEP_APPS)
  return()
endif()

# A user's program, also on the emulated GPU.
add_library(elastic_rank_code OBJECT rank.cpp)
target_link_libraries(elastic_rank_code PUBLIC lockstep_internal)
add_executable(elastic_rank)
target_link_libraries(elastic_rank PRIVATE elastic_rank_code lockstep)

set(slow_cases Slow*)
lockstep_test(elastic_test *_test.cpp jobs.cpp ../dist/jobs.cpp)
add_dependencies(elastic_test elastic_rank lockstep_command)

# The emulator's folder comes after this one, so its target is not known yet.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64
   AND NOT LOCKSTEP_SANITIZE MATCHES thread)
  add_executable(elastic_rank_emulated)
  target_link_libraries(elastic_rank_emulated PRIVATE elastic_rank_code lockstep_emulated)
  add_dependencies(elastic_test elastic_rank_emulated)
endif()
