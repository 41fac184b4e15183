if(NOT LOCKSTEP_APPS)
  return()
endif()

set(slow_cases *FollowPyTorch*/dcgan:*FollowPyTorch*/lstm*)
lockstep_test(examples_test *.cpp)
add_dependencies(examples_test example_vae example_dcgan example_lstm example_contrastive)
