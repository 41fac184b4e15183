cmake_minimum_required(VERSION 3.22)
project(lockstep_course LANGUAGES CXX)

# Where Lockstep was when this folder was made. -DCMAKE_PREFIX_PATH=PREFIX names another place.
set(lockstep_prefix [==[@LOCKSTEP_PREFIX@]==])
find_package(lockstep 0.1 REQUIRED HINTS ${lockstep_prefix})
find_program(LOCKSTEP_COMMAND lockstep HINTS ${lockstep_prefix}/bin REQUIRED)

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
include_directories(${PROJECT_SOURCE_DIR})
link_libraries(lockstep::lockstep)
if(MSVC)
  add_compile_options(/utf-8)
else()
  add_compile_options(-Wall -Werror=return-type)
endif()
add_compile_definitions(_GLIBCXX_ASSERTIONS)  # An index outside a vector stops the rank.

file(GLOB checks CONFIGURE_DEPENDS checks/*.cpp)
add_library(checks OBJECT ${checks})
set_target_properties(checks PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_definitions(checks PRIVATE LOCKSTEP_COMMAND="${LOCKSTEP_COMMAND}"
  COURSE_FOLDER="${PROJECT_SOURCE_DIR}")

file(GLOB exercises CONFIGURE_DEPENDS exercises/[0-9][0-9]_*.cpp)
add_executable(grader ${exercises})
target_link_libraries(grader PRIVATE checks)
target_compile_options(grader PRIVATE $<$<NOT:$<BOOL:${MSVC}>>:-g1>)  # Line numbers, for ./course debug.
target_precompile_headers(grader PRIVATE checks/exercises.h)

enable_testing()
foreach(exercise IN LISTS exercises)
  get_filename_component(name ${exercise} NAME_WE)
  add_test(NAME ${name} COMMAND grader check ${name})
endforeach()
