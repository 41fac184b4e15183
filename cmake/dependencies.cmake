find_package(Threads REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(ZLIB REQUIRED)
if(LOCKSTEP_APPS)
  find_package(CLI11 REQUIRED)
  # For the tokenizer. Debian's PCRE2 has no CMake config.
  find_path(LOCKSTEP_PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
  find_library(LOCKSTEP_PCRE2_LIBRARY pcre2-8 REQUIRED)
  add_library(lockstep_pcre2 INTERFACE IMPORTED)
  target_include_directories(lockstep_pcre2 INTERFACE ${LOCKSTEP_PCRE2_INCLUDE_DIR})
  target_link_libraries(lockstep_pcre2 INTERFACE ${LOCKSTEP_PCRE2_LIBRARY})
endif()
if(LOCKSTEP_TESTS)
  find_package(GTest REQUIRED)
endif()

# What the library's own sources and its tests compile against. Users see none of it.
add_library(lockstep_internal INTERFACE)
target_include_directories(lockstep_internal INTERFACE ${LOCKSTEP_INCLUDE_DIR})
target_compile_definitions(lockstep_internal INTERFACE
  LOCKSTEP_VERSION="${PROJECT_VERSION}" $<$<BOOL:${LOCKSTEP_PORTABLE}>:LOCKSTEP_PORTABLE>)
target_link_libraries(lockstep_internal INTERFACE
  fmt::fmt nlohmann_json::nlohmann_json ZLIB::ZLIB Threads::Threads ${CMAKE_DL_LIBS})
