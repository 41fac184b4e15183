# Installs the readers and models as lockstep::apps and lockstep-apps.pc. They are a component of
# their own, so that a program which links only the library needs none of their dependencies.

# Appends to `own_libraries` the static libraries that `item` brings and that we build, and to
# `system_libraries` the others, each as -l would name it.
function(lockstep_collect_libraries item)
  string(REGEX REPLACE "^\\$<(LINK_ONLY|TARGET_NAME_IF_EXISTS):(.*)>$" "\\2" item "${item}")
  if(item STREQUAL lockstep_internal OR item IN_LIST exported)
    return()
  elseif(TARGET ${item})
    get_target_property(imported ${item} IMPORTED)
    get_target_property(type ${item} TYPE)
    if(NOT imported AND type STREQUAL STATIC_LIBRARY)
      install(TARGETS ${item})
      get_property(name TARGET ${item} PROPERTY OUTPUT_NAME)
      if(NOT name)
        set(name ${item})
      endif()
      list(APPEND own_libraries ${name})
    endif()
    foreach(property IMPORTED_LOCATION IMPORTED_LOCATION_RELEASE INTERFACE_LINK_LIBRARIES)
      get_property(links TARGET ${item} PROPERTY ${property})
      foreach(link IN LISTS links)
        lockstep_collect_libraries(${link})
      endforeach()
    endforeach()
  elseif(item MATCHES "/lib([^/]+)\\.(a|so|dylib|tbd)$" AND NOT CMAKE_MATCH_1 STREQUAL c)
    list(APPEND system_libraries ${CMAKE_MATCH_1})
  elseif(item MATCHES "/([^/]+)\\.lib$")
    list(APPEND system_libraries ${CMAKE_MATCH_1})
  endif()
  set(own_libraries ${own_libraries} PARENT_SCOPE)
  set(system_libraries ${system_libraries} PARENT_SCOPE)
endfunction()

set_target_properties(app_models PROPERTIES OUTPUT_NAME lockstep_apps)
set_target_properties(app_cli PROPERTIES OUTPUT_NAME lockstep_cli)
set(own_libraries "")
set(system_libraries "")
lockstep_collect_libraries(app_models)
list(REMOVE_DUPLICATES system_libraries)

install(CODE "set(apps_root [[${PROJECT_SOURCE_DIR}]])
              set(apps_folder [[${CMAKE_INSTALL_INCLUDEDIR}/lockstep]])")
install(SCRIPT cmake/install_app_headers.cmake)

file(CONFIGURE OUTPUT ${generated}/lockstep-apps.cmake @ONLY CONTENT [[
function(lockstep_import_apps)
  get_filename_component(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../.. ABSOLUTE)
  set(links @own_libraries@)
  list(TRANSFORM links REPLACE "^(.+)$" "${folder}/@CMAKE_STATIC_LIBRARY_PREFIX@\\1@CMAKE_STATIC_LIBRARY_SUFFIX@")
  list(APPEND links lockstep::lockstep)
  foreach(name IN ITEMS @system_libraries@)
    find_library(LOCKSTEP_APPS_${name} ${name})
    if(NOT LOCKSTEP_APPS_${name})
      if(lockstep_FIND_REQUIRED_apps)
        set(lockstep_FOUND FALSE PARENT_SCOPE)
        set(lockstep_NOT_FOUND_MESSAGE
            "lockstep::apps needs lib${name}: install its development package" PARENT_SCOPE)
      endif()
      return()
    endif()
    list(APPEND links ${LOCKSTEP_APPS_${name}})
  endforeach()
  if(NOT TARGET lockstep::apps)
    add_library(lockstep::apps INTERFACE IMPORTED)
    set_target_properties(lockstep::apps PROPERTIES INTERFACE_LINK_LIBRARIES "${links}")
  endif()
  set(lockstep_apps_FOUND TRUE PARENT_SCOPE)
endfunction()
lockstep_import_apps()
]])
install(FILES ${generated}/lockstep-apps.cmake DESTINATION ${config_folder})

list(JOIN own_libraries " -l" pc_own)
list(JOIN system_libraries " -l" pc_system)
if(system_libraries)
  string(PREPEND pc_system -l)
endif()
file(CONFIGURE OUTPUT ${generated}/lockstep-apps.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..

Name: lockstep-apps
Description: The readers and models of the lockstep command
Version: @PROJECT_VERSION@
Requires: lockstep
Libs: -L${libdir} -l@pc_own@ @pc_system@
]])
install(FILES ${generated}/lockstep-apps.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
