add_executable(launch_probe probe.cpp)
target_link_libraries(launch_probe PRIVATE lockstep)

if(LOCKSTEP_APPS)
  lockstep_test(launcher_tests *_test.cpp)
  target_link_libraries(launcher_tests PRIVATE app_cli lockstep)
  add_dependencies(launcher_tests launch_probe lockstep_command)
endif()
