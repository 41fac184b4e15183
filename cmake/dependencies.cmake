# Each library comes from the system if it is there, and else from a pinned release.
include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

# Downloads a release and sets `source` to its folder. The release's own CMake files are not run:
# they would add options, tests and install rules to the user's build.
function(lockstep_fetch name package url sha256)
  string(TOUPPER FETCHCONTENT_SOURCE_DIR_LOCKSTEP_${name} given)
  if(NOT ${given})
    message(STATUS "${name} is not installed, so it is fetched. To build without a network, install "
                   "it: on Debian and Ubuntu, ${package}. docs/install.md lists the others.")
  endif()
  string(TOLOWER lockstep_${name} content)
  FetchContent_Declare(${content} URL ${url} URL_HASH SHA256=${sha256} SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(${content})
  set(source ${${content}_SOURCE_DIR} PARENT_SCOPE)
endfunction()

function(lockstep_import_headers target folder)
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE ${folder})
endfunction()

function(lockstep_fetched_library target folder)
  add_library(${target} STATIC EXCLUDE_FROM_ALL ${ARGN})
  target_include_directories(${target} SYSTEM PUBLIC $<BUILD_INTERFACE:${folder}>)
  target_compile_options(${target} PRIVATE -w)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
endfunction()

find_package(Threads REQUIRED)

# Eigen 5 refuses a request for 3.4, and 3.4.0 one for a range.
find_package(Eigen3 QUIET NO_MODULE)
set(LOCKSTEP_EIGEN Eigen3::Eigen)
if(NOT TARGET Eigen3::Eigen OR (Eigen3_FOUND AND Eigen3_VERSION VERSION_LESS 3.4))
  lockstep_fetch(Eigen libeigen3-dev
    https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz
    8586084f71f9bde545ee7fa6d00288b264a2b7ac3607b974e54d13e7162c1c72)
  set(LOCKSTEP_EIGEN lockstep_eigen)
  lockstep_import_headers(lockstep_eigen ${source})
endif()

if(NOT TARGET nlohmann_json::nlohmann_json)
  find_package(nlohmann_json 3.10 QUIET)
endif()
if(NOT TARGET nlohmann_json::nlohmann_json)
  lockstep_fetch(json nlohmann-json3-dev
    https://github.com/nlohmann/json/releases/download/v3.11.2/json.tar.xz
    8c4b26bf4b422252e13f332bc5e388ec0ab5c3443d24399acb675e68278d341f)
  lockstep_import_headers(nlohmann_json::nlohmann_json ${source}/single_include)
endif()

if(NOT TARGET fmt::fmt)
  find_package(fmt 9 QUIET)
endif()
set(LOCKSTEP_FMT fmt::fmt)
if(NOT TARGET fmt::fmt)
  lockstep_fetch(fmt libfmt-dev
    https://github.com/fmtlib/fmt/archive/refs/tags/9.1.0.tar.gz
    5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2)
  set(LOCKSTEP_FMT lockstep_fmt)
  lockstep_fetched_library(lockstep_fmt ${source}/include ${source}/src/format.cc)
endif()

find_package(ZLIB QUIET)
set(LOCKSTEP_ZLIB ZLIB::ZLIB)
if(NOT TARGET ZLIB::ZLIB)
  lockstep_fetch(zlib zlib1g-dev
    https://github.com/madler/zlib/releases/download/v1.3.1/zlib-1.3.1.tar.gz
    9a93b2b7dfdac77ceba5a558a580e74667dd6fede4585b91eefb60f03b72df23)
  enable_language(C)
  file(GLOB files ${source}/*.c)
  set(LOCKSTEP_ZLIB lockstep_zlib)
  lockstep_fetched_library(lockstep_zlib ${source} ${files})
  target_compile_definitions(lockstep_zlib PRIVATE $<$<NOT:$<BOOL:${MSVC}>>:HAVE_UNISTD_H>)
endif()

if(LOCKSTEP_APPS OR LOCKSTEP_DEMO)
  find_package(CLI11 2.1 QUIET)
  if(NOT TARGET CLI11::CLI11)
    lockstep_fetch(CLI11 libcli11-dev
      https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.1.2.tar.gz
      26291377e892ba0e5b4972cdfd4a2ab3bf53af8dac1f4ea8fe0d1376b625c8cb)
    lockstep_import_headers(CLI11::CLI11 ${source}/include)
  endif()
endif()

if(LOCKSTEP_APPS)
  # For the tokenizer. Debian's PCRE2 has no CMake config.
  find_path(LOCKSTEP_PCRE2_INCLUDE_DIR pcre2.h)
  find_library(LOCKSTEP_PCRE2_LIBRARY pcre2-8)
  if(LOCKSTEP_PCRE2_INCLUDE_DIR AND LOCKSTEP_PCRE2_LIBRARY)
    lockstep_import_headers(lockstep_pcre2 ${LOCKSTEP_PCRE2_INCLUDE_DIR})
    target_link_libraries(lockstep_pcre2 INTERFACE ${LOCKSTEP_PCRE2_LIBRARY})
  else()
    lockstep_fetch(PCRE2 libpcre2-dev
      https://github.com/PCRE2Project/pcre2/releases/download/pcre2-10.42/pcre2-10.42.tar.bz2
      8d36cd8cb6ea2a4c2bb358ff6411b0c788633a2a45dabbf1aeb4b701d1b5e840)
    # As its NON-AUTOTOOLS-BUILD file describes.
    enable_language(C)
    set(generated ${PROJECT_BINARY_DIR}/pcre2)
    configure_file(${source}/src/pcre2.h.generic ${generated}/pcre2.h COPYONLY)
    configure_file(${source}/src/config.h.generic ${generated}/config.h COPYONLY)
    configure_file(${source}/src/pcre2_chartables.c.dist ${generated}/chartables.c COPYONLY)
    file(GLOB files ${source}/src/pcre2_*.c)
    list(FILTER files EXCLUDE REGEX "_(dftables|fuzzsupport|jit_(match|misc|test)|printint|ucptables)\\.c$")
    lockstep_fetched_library(lockstep_pcre2 ${generated} ${files} ${generated}/chartables.c)
    target_include_directories(lockstep_pcre2 PRIVATE ${source}/src)
    target_compile_definitions(lockstep_pcre2 PRIVATE
      HAVE_CONFIG_H HAVE_MEMMOVE SUPPORT_UNICODE PCRE2_CODE_UNIT_WIDTH=8 PUBLIC PCRE2_STATIC)
  endif()

  # For pictures. These are not fetched, as libjpeg-turbo builds only as a project of its own.
  set(LOCKSTEP_PICTURE_FORMATS "")
  foreach(format JPEG PNG)
    find_package(${format} QUIET)
    if(${format}_FOUND)
      list(APPEND LOCKSTEP_PICTURE_FORMATS ${format})
    else()
      message(STATUS "Lockstep: no ${format} files can be read, as their library is not installed. "
                     "On Debian and Ubuntu, install libjpeg-dev and libpng-dev.")
    endif()
  endforeach()

  # For the encodings of tables and text. It is a part of glibc, musl and macOS, but not of Windows.
  find_package(Iconv REQUIRED)

  # For letter case and composed accents in tables.
  find_path(LOCKSTEP_UTF8PROC_INCLUDE_DIR utf8proc.h)
  find_library(LOCKSTEP_UTF8PROC_LIBRARY utf8proc)
  if(LOCKSTEP_UTF8PROC_INCLUDE_DIR AND LOCKSTEP_UTF8PROC_LIBRARY)
    lockstep_import_headers(lockstep_utf8proc ${LOCKSTEP_UTF8PROC_INCLUDE_DIR})
    target_link_libraries(lockstep_utf8proc INTERFACE ${LOCKSTEP_UTF8PROC_LIBRARY})
  else()
    lockstep_fetch(utf8proc libutf8proc-dev
      https://github.com/JuliaStrings/utf8proc/archive/refs/tags/v2.8.0.tar.gz
      a0a60a79fe6f6d54e7d411facbfcc867a6e198608f2cd992490e46f04b1bcecc)
    enable_language(C)
    lockstep_fetched_library(lockstep_utf8proc ${source} ${source}/utf8proc.c)
    target_compile_definitions(lockstep_utf8proc PUBLIC UTF8PROC_STATIC)
  endif()
endif()

if(LOCKSTEP_TESTS)
  find_package(GTest 1.11 QUIET CONFIG)
  if(NOT TARGET GTest::gtest)
    lockstep_fetch(GoogleTest libgtest-dev
      https://github.com/google/googletest/archive/refs/tags/release-1.12.1.tar.gz
      81964fe578e9bd7c94dfdb09c8e4d6e6759e19967e397dbea48d1c10e45d0df2)
    set(source ${source}/googletest)
    lockstep_fetched_library(lockstep_gtest ${source}/include ${source}/src/gtest-all.cc)
    lockstep_fetched_library(lockstep_gtest_main ${source}/include ${source}/src/gtest_main.cc)
    target_include_directories(lockstep_gtest PRIVATE ${source})
    target_link_libraries(lockstep_gtest_main PUBLIC lockstep_gtest)
    add_library(GTest::gtest ALIAS lockstep_gtest)
    add_library(GTest::gtest_main ALIAS lockstep_gtest_main)
  endif()
endif()

# What the library's own sources and its tests compile against. Users see none of it.
add_library(lockstep_internal INTERFACE)
target_include_directories(lockstep_internal INTERFACE ${LOCKSTEP_INCLUDE_DIR})
target_compile_definitions(lockstep_internal INTERFACE
  LOCKSTEP_VERSION="${PROJECT_VERSION}" $<$<BOOL:${LOCKSTEP_PORTABLE}>:LOCKSTEP_PORTABLE>)
target_link_libraries(lockstep_internal INTERFACE
  ${LOCKSTEP_FMT} nlohmann_json::nlohmann_json ${LOCKSTEP_ZLIB} Threads::Threads ${CMAKE_DL_LIBS})
