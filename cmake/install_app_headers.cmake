# Run at install time. Installs apps/apps.h and the headers that it reaches, under lockstep/, so
# that they claim no other name on a user's include path.
cmake_policy(VERSION 3.22)

cmake_path(ABSOLUTE_PATH apps_folder BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")
set(waiting apps/apps.h)
set(installed "")
while(waiting)
  list(POP_FRONT waiting path)
  if(path IN_LIST installed)
    continue()
  endif()
  list(APPEND installed ${path})
  file(READ "${apps_root}/${path}" text)
  string(REGEX MATCHALL "#include \"apps/[^\"]+" included "${text}")
  list(TRANSFORM included REPLACE "#include \"" "")
  list(APPEND waiting ${included})

  cmake_path(GET path PARENT_PATH parent)
  file(INSTALL "${apps_root}/${path}" DESTINATION "${apps_folder}/${parent}" MESSAGE_NEVER)
  string(REPLACE "#include \"apps/" "#include \"lockstep/apps/" text "${text}")
  file(WRITE "$ENV{DESTDIR}${apps_folder}/${path}" "${text}")
endwhile()
