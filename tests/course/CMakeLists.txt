# A sanitized library links only into sanitized programs.
if(LOCKSTEP_SANITIZE OR NOT LOCKSTEP_APPS)
  return()
endif()

# For clang-tidy and editors; the tests build it as a student would.
add_library(course_sources OBJECT EXCLUDE_FROM_ALL)
set(course ${PROJECT_SOURCE_DIR}/apps/course)
lockstep_sources(course_sources ${course}/project/checks/*.cpp ${course}/solutions/*.cpp)
target_include_directories(course_sources PRIVATE ${course}/project)
target_compile_definitions(course_sources PRIVATE LOCKSTEP_COMMAND="lockstep" COURSE_FOLDER=".")
target_link_libraries(course_sources PRIVATE lockstep)

set(test_timeout 1000)
lockstep_test(course_tests *.cpp)
target_compile_definitions(course_tests PRIVATE CMAKE_COMMAND="${CMAKE_COMMAND}"
  CTEST_COMMAND="${CMAKE_CTEST_COMMAND}" CXX_COMPILER="${CMAKE_CXX_COMPILER}")
add_dependencies(course_tests lockstep_command toy_ddp)
