# The program that the tests start once per rank. Its loops cover 25 MiB, so it is optimized.
add_executable(dist_rank)
lockstep_sources(dist_rank rank/*.cpp)
target_compile_options(dist_rank PRIVATE -O1)
target_include_directories(dist_rank PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(dist_rank PRIVATE lockstep_internal lockstep)

lockstep_test(dist_tests *.cpp)
target_compile_definitions(dist_tests PRIVATE LOCKSTEP_HAS_MPI=$<BOOL:${LOCKSTEP_HAS_MPI}>)
add_dependencies(dist_tests dist_rank toy_ddp lockstep_command)
