if(NOT LOCKSTEP_APPS)
  return()
endif()

# Cases in suites named Slow* train on real data, and carry the label `slow`.
add_executable(training_test)
lockstep_sources(training_test *.cpp)
target_link_libraries(training_test PRIVATE test_support app_commands lockstep GTest::gtest_main)
add_dependencies(training_test lockstep_command toy_ddp)
gtest_discover_tests(training_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     TEST_FILTER -Slow* PROPERTIES TIMEOUT 300 LABELS training_test)
gtest_discover_tests(training_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     TEST_FILTER Slow* PROPERTIES TIMEOUT 900 LABELS slow)
