lockstep_test(data_test *.cpp)
target_link_libraries(data_test PRIVATE ${app_libraries} lockstep)
add_dependencies(data_test lockstep_command)
