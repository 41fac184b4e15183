# An object library, so that the same tests can be linked with the CUDA emulator.
add_library(op_table OBJECT)
lockstep_sources(op_table *.cpp)
target_link_libraries(op_table PUBLIC test_support)

lockstep_test(ops_test device.h)
target_link_libraries(ops_test PRIVATE op_table)
