# The course lies beside the command, in a build folder as in an installed tree: bin/../share.
set(course ${PROJECT_BINARY_DIR}/share/lockstep/course)
file(GLOB_RECURSE course_files CONFIGURE_DEPENDS project/* solutions/*)
add_custom_command(OUTPUT ${course}/CMakeLists.txt DEPENDS ${course_files} assemble.cmake
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${course} -DFOR_WINDOWS=${WIN32}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/assemble.cmake VERBATIM)
add_custom_target(course_project DEPENDS ${course}/CMakeLists.txt)
add_dependencies(lockstep_command course_project)

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/doc/lockstep)
lockstep_link_folder(${PROJECT_SOURCE_DIR}/docs ${PROJECT_BINARY_DIR}/share/doc/lockstep/docs)
