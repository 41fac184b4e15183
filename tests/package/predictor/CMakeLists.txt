# A user's project that loads finished runs.
cmake_minimum_required(VERSION 3.22)
project(my_predictor LANGUAGES CXX)

find_package(lockstep 0.1 REQUIRED COMPONENTS apps)
add_executable(my_predictor main.cpp)
target_link_libraries(my_predictor PRIVATE lockstep::apps)

target_compile_options(my_predictor PRIVATE -Wall -Wextra -Wpedantic -Werror)
set_target_properties(my_predictor PROPERTIES NO_SYSTEM_FROM_IMPORTED ON)
