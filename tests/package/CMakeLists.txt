# A sanitized library links only into sanitized programs.
if(LOCKSTEP_SANITIZE OR NOT LOCKSTEP_APPS)
  return()
endif()

# For clang-tidy and editors; the tests build it as a user would.
add_library(consumer OBJECT EXCLUDE_FROM_ALL consumer/main.cpp)
target_link_libraries(consumer PRIVATE lockstep)
add_library(predictor OBJECT EXCLUDE_FROM_ALL predictor/main.cpp)
target_link_libraries(predictor PRIVATE lockstep::apps)

set(test_timeout 1000)
lockstep_test(package_tests *.cpp)
target_compile_definitions(package_tests PRIVATE CMAKE_COMMAND="${CMAKE_COMMAND}"
  CPACK_COMMAND="${CMAKE_CPACK_COMMAND}" CXX_COMPILER="${CMAKE_CXX_COMPILER}")
add_dependencies(package_tests lockstep_command toy_ddp)
