# The toolchain of `./dev windows`: MinGW-w64 with POSIX threads, which std::thread needs.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR x86_64)
set(triple x86_64-w64-mingw32)
find_program(CMAKE_C_COMPILER NAMES ${triple}-gcc-posix ${triple}-gcc)
find_program(CMAKE_CXX_COMPILER NAMES ${triple}-g++-posix ${triple}-g++)
set(CMAKE_RC_COMPILER ${triple}-windres)

# The host's libraries are of no use, but for those that are only headers. ./dev gathers them all.
set(gathered ${CMAKE_CURRENT_LIST_DIR}/../build/windows/libraries)
cmake_path(NORMAL_PATH gathered)
set(CMAKE_FIND_ROOT_PATH /usr/${triple} ${gathered}/conda/Library)
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
foreach(kind INCLUDE LIBRARY PACKAGE)
  set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()
set(ZLIB_USE_STATIC_LIBS ON)
# These take the place of downloads.
file(GLOB folders ${gathered}/sources/*)
foreach(folder IN LISTS folders)
  get_filename_component(name ${folder} NAME)
  set(FETCHCONTENT_SOURCE_DIR_LOCKSTEP_${name} ${folder} CACHE PATH "")
endforeach()
