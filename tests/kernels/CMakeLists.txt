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
