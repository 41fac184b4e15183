# cmake -DOUTPUT=DIR -P assemble.cmake: makes the folder that `lockstep course new` copies. It is
# project/, with a starter cut from each solution.
file(REMOVE_RECURSE ${OUTPUT})
file(COPY ${CMAKE_CURRENT_LIST_DIR}/project/ DESTINATION ${OUTPUT})
if(NOT FOR_WINDOWS)
  file(CREATE_LINK ../../doc/lockstep/docs ${OUTPUT}/manual SYMBOLIC)
  file(REMOVE ${OUTPUT}/course.cmd)
endif()

file(GLOB solutions ${CMAKE_CURRENT_LIST_DIR}/solutions/*.cpp)
foreach(solution IN LISTS solutions)
  file(READ ${solution} code)
  # CMake's patterns have no shortest match, so one character stands for the closing mark.
  string(ASCII 1 end)
  string(REPLACE "// END SOLUTION" ${end} code "${code}")
  string(REGEX REPLACE "// BEGIN SOLUTION[^${end}]*${end}"
         "blank();  // Your code goes here, in place of this line." code "${code}")
  if(code MATCHES "SOLUTION|${end}" OR NOT code MATCHES "blank\\(\\)")
    message(FATAL_ERROR "${solution} needs pairs of // BEGIN SOLUTION and // END SOLUTION")
  endif()
  get_filename_component(name ${solution} NAME)
  file(WRITE ${OUTPUT}/exercises/${name} "${code}")
endforeach()
file(TOUCH ${OUTPUT}/CMakeLists.txt)  # The build goes by its date.
