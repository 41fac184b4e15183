find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT LOCKSTEP_APPS OR NOT Python3_FOUND OR NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  return()
endif()

# The timeout is long enough that a loaded machine freezes no rank by itself.
add_test(NAME Campaign.ASeededSliceHasNoFinding
  COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/campaign.py
          $<TARGET_FILE_DIR:lockstep_command> 1 16 --timeout 4)
set_tests_properties(Campaign.ASeededSliceHasNoFinding PROPERTIES TIMEOUT 900 LABELS slow)
