cmake_minimum_required(VERSION 3.22)
project(lockstep VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "A small C++20 training engine with distributed data parallelism")

option(LOCKSTEP_APPS "Build toy_ddp, lockstep, the lessons and the examples" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_TESTS "Build the tests" OFF)
option(LOCKSTEP_CUDA "Build the CUDA and NCCL back ends if the toolkit is found" ON)
option(LOCKSTEP_MPI "Build the MPI back end if MPI is found" ON)
option(LOCKSTEP_AVX "On x86-64, build the AVX2 and AVX-512 kernels beside the baseline" ON)
option(LOCKSTEP_PORTABLE "Use the POSIX fallbacks in place of Linux-only calls" OFF)
option(LOCKSTEP_WERROR "Treat warnings as errors" OFF)
set(LOCKSTEP_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined")

include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)

# All of the library but its GPU code, so that the tests can link it with the emulator instead.
add_library(lockstep_core OBJECT)
target_link_libraries(lockstep_core PRIVATE lockstep_internal)
foreach(layer IN LISTS LOCKSTEP_LAYERS)
  add_subdirectory(${layer})
endforeach()

# Links the core into `target`, which still needs a CUDA back end: real, absent or emulated.
function(lockstep_library target)
  add_library(${target} STATIC $<TARGET_OBJECTS:lockstep_core> ${LOCKSTEP_CPU_OBJECTS})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${LOCKSTEP_INCLUDE_DIR}>)
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:lockstep_internal>)
endfunction()

lockstep_library(lockstep)
add_library(lockstep::lockstep ALIAS lockstep)
include(cmake/cuda.cmake)
if(WIN32)
  include(cmake/windows.cmake)
endif()

if(LOCKSTEP_DEMO)  # Set by the preset of that name.
  include(cmake/demo.cmake)
elseif(LOCKSTEP_APPS)
  add_subdirectory(apps)
  add_subdirectory(tests/peers EXCLUDE_FROM_ALL)  # `./dev bench` needs them, with tests off too.
endif()
if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
include(cmake/install.cmake)
