lockstep_test(nn_test *.cpp)
