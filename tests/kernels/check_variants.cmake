# Fails if a CPU variant's objects could run on a processor that lacks its instructions: through a
# symbol that the linker may share with other code, or through a static initializer.
set(checked 0)
foreach(object IN LISTS OBJECTS)
  string(REGEX MATCH "lockstep_([a-z0-9]+)\\.dir" _ ${object})
  set(variant ${CMAKE_MATCH_1})
  if(variant STREQUAL baseline)
    continue()
  endif()
  execute_process(COMMAND ${NM} --defined-only ${object} OUTPUT_VARIABLE symbols
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL " [TW] [^\n]+|_GLOBAL__sub_I[^\n]+" shared "${symbols}")
  list(FILTER shared EXCLUDE REGEX "[0-9_]${variant}|__clang_call_terminate")
  if(shared)
    message(FATAL_ERROR "${object} has code outside its variant's namespace: ${shared}")
  endif()
  math(EXPR checked "${checked} + 1")
endforeach()
message(STATUS "${checked} objects checked")
