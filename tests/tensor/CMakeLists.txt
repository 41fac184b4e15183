lockstep_test(tensor_test *.cpp)
