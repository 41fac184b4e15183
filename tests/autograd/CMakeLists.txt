lockstep_test(autograd_test *.cpp)
