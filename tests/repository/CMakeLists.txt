lockstep_test(repository_tests *.cpp)
