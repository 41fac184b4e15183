# The library with its real CUDA sources compiled as C++ against the emulator, and twins of the
# programs. It needs no toolkit, and is never installed.
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64
   OR LOCKSTEP_SANITIZE MATCHES thread)
  message(STATUS "Lockstep: no CUDA emulator, whose fibers need x86-64 Linux without TSan")
  return()
endif()

set(cuda_dir ${PROJECT_SOURCE_DIR}/kernels/cuda)
file(GLOB kernels CONFIGURE_DEPENDS ${cuda_dir}/*.cu ${cuda_dir}/fast/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(emulated_kernels OBJECT ${kernels})
add_library(emulated_gpu OBJECT ${LOCKSTEP_CUDA_HOST_SOURCES})
lockstep_sources(emulated_gpu *.cpp)
lockstep_library(lockstep_emulated)
foreach(target emulated_kernels emulated_gpu)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${target} PRIVATE include ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE lockstep_internal)
  target_compile_definitions(${target} PRIVATE LOCKSTEP_HAS_CUDNN LOCKSTEP_HAS_NCCL)
  target_compile_options(${target} PRIVATE -O1)
  target_sources(lockstep_emulated PRIVATE $<TARGET_OBJECTS:${target}>)
endforeach()
target_compile_options(emulated_kernels PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas
                                                $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
# A misaligned vector load stops a GPU, so it stops the emulator too.
if(NOT LOCKSTEP_SANITIZE)
  target_compile_options(emulated_kernels PRIVATE -fsanitize=alignment
                                                  -fsanitize-undefined-trap-on-error)
  set_source_files_properties(blas.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()

if(TARGET app_toy_ddp)
  add_executable(toy_ddp_emulated)
  target_link_libraries(toy_ddp_emulated PRIVATE app_toy_ddp app_cli lockstep_emulated)
endif()
if(TARGET app_main)
  add_executable(lockstep_emulated_command)
  target_link_libraries(lockstep_emulated_command PRIVATE app_main ${app_libraries} lockstep_emulated)
  set_target_properties(lockstep_emulated_command PROPERTIES OUTPUT_NAME lockstep_emulated)
endif()
