# A user's project. It uses an installed Lockstep, or fetches the one at LOCKSTEP_URL.
cmake_minimum_required(VERSION 3.22)
project(my_trainer LANGUAGES CXX)

if(LOCKSTEP_URL)
  include(FetchContent)
  FetchContent_Declare(lockstep GIT_REPOSITORY ${LOCKSTEP_URL} GIT_TAG main)
  FetchContent_MakeAvailable(lockstep)
else()
  find_package(lockstep 0.1 REQUIRED)
endif()

add_executable(my_trainer main.cpp)
target_link_libraries(my_trainer PRIVATE lockstep::lockstep)

# The headers must be free of warnings even where they do not count as the system's.
target_compile_options(my_trainer PRIVATE -Wall -Wextra -Wpedantic -Werror)
set_target_properties(my_trainer PROPERTIES NO_SYSTEM_FROM_IMPORTED ON)
