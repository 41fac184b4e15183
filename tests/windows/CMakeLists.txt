# check.sh runs these. A build for Linux makes the program that plays the user.
if(NOT WIN32)
  if(LOCKSTEP_APPS)
    add_executable(windows_test EXCLUDE_FROM_ALL user_test.cpp ../dist/jobs.cpp ../elastic/jobs.cpp)
    target_link_libraries(windows_test PRIVATE test_support lockstep GTest::gtest_main)
  endif()
  return()
endif()

# The tests that need no more of the system than files and threads.
lockstep_test(system_test system_test.cpp ../autograd/engine_test.cpp ../kernels/portable_test.cpp)

# Programs that the tests of other folders start, as ranks.
add_executable(training_test ../training/checkpoint_test.cpp ../training/changing_models_test.cpp
               ../training/harness.cpp)
target_link_libraries(training_test PRIVATE test_support lockstep GTest::gtest_main)
file(GLOB rank_sources CONFIGURE_DEPENDS ../dist/rank/*.cpp)
add_executable(dist_rank ${rank_sources})
target_compile_options(dist_rank PRIVATE -O1)
add_executable(pinned_bits ../kernels/pinned_bits.cpp
               ${PROJECT_SOURCE_DIR}/apps/models/language/key_value_cache.cpp)
add_executable(console console.cpp)
foreach(program dist_rank pinned_bits console)
  target_include_directories(${program} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${program} PRIVATE lockstep_internal lockstep)
endforeach()
