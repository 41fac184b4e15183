add_executable(pinned_bits pinned_bits.cpp ${PROJECT_SOURCE_DIR}/apps/models/language/key_value_cache.cpp)
target_include_directories(pinned_bits PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(pinned_bits PRIVATE lockstep_internal lockstep)

lockstep_test(kernels_test *_test.cpp)
add_dependencies(kernels_test pinned_bits)

if(NOT LOCKSTEP_SANITIZE AND CMAKE_SYSTEM_NAME STREQUAL Linux AND TARGET lockstep_avx2)
  add_test(NAME CpuVariants.ShareNoCode
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=${LOCKSTEP_CPU_OBJECTS}"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/check_variants.cmake)

  find_program(LOCKSTEP_QEMU qemu-x86_64)
  if(LOCKSTEP_QEMU)
    add_test(NAME CpuVariants.RunOnAProcessorWithoutAvx
             COMMAND ${LOCKSTEP_QEMU} -cpu core2duo $<TARGET_FILE:ops_test> --gtest_filter=-*/matmul)
  else()
    add_test(NAME CpuVariants.RunOnAProcessorWithoutAvx
             COMMAND ${CMAKE_COMMAND} -E echo "skipped: qemu-x86_64 is not installed")
  endif()
  set_tests_properties(CpuVariants.RunOnAProcessorWithoutAvx PROPERTIES
                       SKIP_REGULAR_EXPRESSION "skipped: " TIMEOUT 300)
endif()
