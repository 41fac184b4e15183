# Tests spend their time in the library, so their own code is built for compile speed.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:$<IF:$<BOOL:${MSVC}>,/Od,-O0>>)
if(CMAKE_BUILD_TYPE STREQUAL Release)
  set(CMAKE_UNITY_BUILD ON)  # GoogleTest's headers take longer than most files of tests.
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
endif()
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
include(GoogleTest)
set(test_timeout 300)  # Seconds. A suite may set its own.

add_library(test_support STATIC)
if(WIN32)
  lockstep_sources(test_support support/expect.cpp support/files.cpp)
else()
  lockstep_sources(test_support support/*.cpp)
endif()
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(test_support PUBLIC
  LOCKSTEP_SOURCE_DIR="${PROJECT_SOURCE_DIR}" LOCKSTEP_BINARY_DIR="${PROJECT_BINARY_DIR}")
target_link_libraries(test_support PUBLIC lockstep_internal GTest::gtest)

# A test program from the files that match the patterns. Each case is one CTest test. Those that
# match the suite's `slow_cases` train for long, and carry the label `slow`, which `./dev asan` skips.
function(lockstep_test name)
  add_executable(${name})
  lockstep_sources(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support lockstep GTest::gtest_main)
  set(discovery ${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
  if(slow_cases)
    gtest_discover_tests(${discovery} TEST_FILTER ${slow_cases} PROPERTIES TIMEOUT 900 LABELS slow)
    list(APPEND discovery TEST_FILTER -${slow_cases})
  endif()
  gtest_discover_tests(${discovery} PROPERTIES TIMEOUT ${test_timeout} LABELS ${name})
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
list(FILTER suites EXCLUDE REGEX "/peers/CMakeLists.txt$")
if(WIN32)  # The other suites start processes as POSIX does.
  list(FILTER suites INCLUDE REGEX "/(nn|ops|tensor|windows)/CMakeLists.txt$")
endif()
foreach(suite IN LISTS suites)
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
