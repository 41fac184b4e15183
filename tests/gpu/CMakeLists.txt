# Each program here is built twice: with the real library, and as NAME_emulated.
function(lockstep_gpu_program name)
  add_library(${name}_code OBJECT ${ARGN})
  target_link_libraries(${name}_code PUBLIC test_support)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${name}_code lockstep)
  if(TARGET lockstep_emulated)
    add_executable(${name}_emulated)
    target_link_libraries(${name}_emulated PRIVATE ${name}_code lockstep_emulated)
  endif()
endfunction()

# One process: the op table, and what only a GPU has.
lockstep_gpu_program(gpu_ops_test ops_test.cpp fast_test.cpp)
target_link_libraries(gpu_ops_test PRIVATE op_table)
add_test(NAME GpuOps.real COMMAND gpu_ops_test)
set_tests_properties(GpuOps.real PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600 LABELS gpu_test)
if(TARGET lockstep_emulated)
  target_link_libraries(gpu_ops_test_emulated PRIVATE op_table)
  target_sources(gpu_ops_test_emulated PRIVATE emulator_test.cpp launches_test.cpp
                 ${PROJECT_SOURCE_DIR}/apps/models/language/key_value_cache.cpp)
  target_include_directories(gpu_ops_test_emulated PRIVATE ../emulator/include)
  foreach(order forward reverse)
    add_test(NAME GpuOps.emulated_${order} COMMAND gpu_ops_test_emulated)
    set_tests_properties(GpuOps.emulated_${order} PROPERTIES TIMEOUT 600 LABELS gpu_test
                         ENVIRONMENT "EMULATOR_ORDER=${order};CUDA_VISIBLE_DEVICES=1")
  endforeach()
  # The plain kernels behind the fast ones: for all cases, and for those that a library refuses.
  foreach(setting LOCKSTEP_PLAIN_KERNELS=all EMULATOR_FAULT=picky_libraries)
    string(REGEX REPLACE ".*=" "" name ${setting})
    add_test(NAME GpuOps.emulated_fallback_${name} COMMAND gpu_ops_test_emulated
             --gtest_filter=GpuKernels.Conv*:GpuKernels.Large*:Ops/*/*conv*:Ops/*/linear*:Ops/*/fast_*)
    set_tests_properties(GpuOps.emulated_fallback_${name} PROPERTIES TIMEOUT 600 LABELS gpu_test
                         ENVIRONMENT "${setting};CUDA_VISIBLE_DEVICES=1")
  endforeach()
endif()

# Ranks as real processes.
lockstep_gpu_program(gpu_rank rank.cpp)
set(slow_cases *GpuBf16.GptLoss*:*GpuBf16.Llama*:*GpuBf16.ExactMode*:*GpuBf16.Peak*:GpuFallback.Doctor*)
lockstep_test(gpu_test machine.cpp bf16_test.cpp placement_test.cpp training_test.cpp)
add_dependencies(gpu_test gpu_rank toy_ddp lockstep_command)
if(TARGET lockstep_emulated)
  add_dependencies(gpu_test gpu_rank_emulated toy_ddp_emulated lockstep_emulated_command)
endif()

# Whatever cards the build is for, the fast kernels must fit the registers of both generations.
if(TARGET lockstep_cuda AND LOCKSTEP_WERROR)
  add_library(fast_kernels_without_spills OBJECT)
  lockstep_sources(fast_kernels_without_spills ${PROJECT_SOURCE_DIR}/kernels/cuda/fast/*.cu)
  set_target_properties(fast_kernels_without_spills PROPERTIES
    CUDA_STANDARD 20 CUDA_ARCHITECTURES "80-real;90-real" UNITY_BUILD OFF)
  target_link_libraries(fast_kernels_without_spills PRIVATE lockstep_internal)
  target_compile_options(fast_kernels_without_spills PRIVATE
    --fmad=false -Werror=all-warnings -Xptxas=--warn-on-spills)
endif()
