# The apps' code sees the library's headers but does not link it, so that the tests can link the
# same objects with the emulated GPU.
function(lockstep_app_code name type)
  add_library(${name} ${type} ${ARGN})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PUBLIC lockstep_internal)
endfunction()

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
lockstep_app_code(app_cli STATIC ${cli_sources})
target_link_libraries(app_cli PRIVATE CLI11::CLI11)
# CLI11 takes twice as long to compile at -O2, for no gain.
set_source_files_properties(cli/parse.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Release>:-O1> SKIP_UNITY_BUILD_INCLUSION ON)

# The readers and models, which users' programs link as lockstep::apps.
file(GLOB_RECURSE model_sources CONFIGURE_DEPENDS data/*.cpp models/*.cpp)
lockstep_app_code(app_models STATIC ${model_sources})
target_link_libraries(app_models PUBLIC app_cli lockstep_utf8proc lockstep_pcre2 Iconv::Iconv)
foreach(format IN LISTS LOCKSTEP_PICTURE_FORMATS)
  target_link_libraries(app_models PUBLIC ${format}::${format})
  target_compile_definitions(app_models PRIVATE LOCKSTEP_HAS_${format})
endforeach()
# Their headers define many short macros.
set_source_files_properties(data/pictures/jpeg.cpp data/pictures/png.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

# These libraries do not name the one that they call, so each is listed, and before it.
set(app_libraries app_commands app_models app_cli)
set(app_libraries ${app_libraries} PARENT_SCOPE)

# For a project that builds Lockstep as a part of itself. cmake/install_apps.cmake has the other way.
add_library(lockstep_apps INTERFACE)
target_link_libraries(lockstep_apps INTERFACE app_models lockstep)
add_library(lockstep::apps ALIAS lockstep_apps)
lockstep_link_folder(${CMAKE_CURRENT_SOURCE_DIR} ${LOCKSTEP_INCLUDE_DIR}/lockstep/apps)

file(GLOB_RECURSE command_sources CONFIGURE_DEPENDS commands/*.cpp)
list(FILTER command_sources EXCLUDE REGEX "/commands/main.cpp$")
lockstep_app_code(app_commands STATIC ${command_sources})
target_link_libraries(app_commands PUBLIC app_models)

# The report's HTML, CSS and JavaScript go into the command.
file(GLOB page_files CONFIGURE_DEPENDS commands/explain/page/*)
set(page_source ${CMAKE_CURRENT_BINARY_DIR}/explain_page.cpp)
add_custom_command(OUTPUT ${page_source} DEPENDS ${page_files} commands/explain/embed.cmake
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${page_source}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/commands/explain/embed.cmake VERBATIM)
add_custom_target(explain_page DEPENDS ${page_source})  # Lint needs it, and builds nothing else.
add_dependencies(app_commands explain_page)
target_sources(app_commands PRIVATE ${page_source})
set_source_files_properties(${page_source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

lockstep_app_code(app_main OBJECT commands/main.cpp)
add_executable(lockstep_command)
target_link_libraries(lockstep_command PRIVATE app_main ${app_libraries} lockstep)
set_target_properties(lockstep_command PROPERTIES OUTPUT_NAME lockstep)
add_subdirectory(course)

# One-file programs, which need none of the command's code.
file(GLOB programs CONFIGURE_DEPENDS toy_ddp.cpp lessons/*.cpp examples/*.cpp)
foreach(source IN LISTS programs)
  get_filename_component(name ${source} NAME_WE)
  if(source MATCHES "/examples/[^/]+$")
    string(PREPEND name example_)
  endif()
  lockstep_app_code(app_${name} OBJECT ${source})
  add_executable(${name})
  target_link_libraries(${name} PRIVATE app_${name} app_cli lockstep)
  if(name MATCHES "^lesson")
    list(APPEND lessons ${name})
  endif()
endforeach()
set(LOCKSTEP_LESSONS ${lessons} PARENT_SCOPE)
