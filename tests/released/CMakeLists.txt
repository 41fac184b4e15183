# Programs that were written against release 0.1.0 as a user would write them. Each checks its own
# result. They are never edited: if one stops building or passing, the library broke its interface.
if(LOCKSTEP_SANITIZE)
  return()
endif()

file(GLOB programs CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS programs)
  get_filename_component(name ${source} NAME_WE)
  add_executable(released_${name} ${source})
  target_link_libraries(released_${name} PRIVATE lockstep)
  # They cannot be mended, so neither the compiler's warnings nor clang-tidy apply.
  target_compile_options(released_${name} PRIVATE -w)
  set_target_properties(released_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD OFF)
  add_test(NAME Released.${name} COMMAND released_${name})
  set_tests_properties(Released.${name} PROPERTIES TIMEOUT ${test_timeout} LABELS released
                       ENVIRONMENT LOCKSTEP_DEVICE=cpu)
endforeach()
