# What the library, and every program that links it, needs on Windows.

# The macros of <windows.h> must not reach the other sources.
get_target_property(sources lockstep_core SOURCES)
set(system_sources ${sources})
list(FILTER system_sources INCLUDE REGEX "/os/(windows/|socket)")
list(REMOVE_ITEM sources ${system_sources})
set_source_files_properties(${system_sources} PROPERTIES UNITY_GROUP system)
foreach(source IN LISTS sources)
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
  string(REGEX MATCH "^dist" group ${path})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP core${group})
endforeach()
set_target_properties(lockstep_core PROPERTIES UNITY_BUILD_MODE GROUP)

# Call nothing in user32: a program that loads it is not told of a shutdown.
set(LOCKSTEP_WINDOWS_LIBRARIES ws2_32 iphlpapi bcrypt advapi32)
# Our programs get Linux's 8 MiB of stack, and need none of MinGW's DLLs.
if(MSVC)
  add_link_options(/STACK:8388608)
else()
  add_link_options(LINKER:--stack=8388608 -static)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12.3)
  # See kernels/os/windows/old_gcc_paths.cpp.
  set(do_in _ZNKSt7codecvtIwciE5do_inERiPKcS3_RS3_PwS5_RS5_)
  set(mend -Wl,--wrap=${do_in},--defsym=__wrap_${do_in}=lockstep_decode_path,-u,lockstep_decode_path)
  list(APPEND LOCKSTEP_WINDOWS_LIBRARIES ${mend})
endif()
target_link_libraries(lockstep PRIVATE ${LOCKSTEP_WINDOWS_LIBRARIES})

# The manifest makes a program's arguments, variables and narrow paths UTF-8. A program that has
# one of its own sets its property LOCKSTEP_NO_MANIFEST.
set(manifest utf8.rc)
if(MSVC)
  set(manifest utf8.manifest)
endif()
set(manifest_folder ${PROJECT_SOURCE_DIR}/kernels/os/windows)
set(takes_manifest "$<AND:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>,\
$<NOT:$<BOOL:$<TARGET_PROPERTY:LOCKSTEP_NO_MANIFEST>>>>")
set(in_checkout "$<${takes_manifest}:${manifest_folder}/${manifest}>")
target_sources(lockstep INTERFACE "$<BUILD_INTERFACE:${in_checkout}>"
  "$<INSTALL_INTERFACE:$<${takes_manifest}:$<INSTALL_PREFIX>/share/lockstep/${manifest}>>")
# For a project that finds the build folder.
file(WRITE ${PROJECT_BINARY_DIR}/lockstep-manifest.cmake
     "target_sources(lockstep::lockstep INTERFACE [[${in_checkout}]])\n")
