# Compiler settings, and the include tree that gives every header a `lockstep/` prefix.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  find_program(LOCKSTEP_CCACHE ccache)
  if(LOCKSTEP_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_CXX_COMPILER_LAUNCHER ${LOCKSTEP_CCACHE})
    set(CMAKE_CUDA_COMPILER_LAUNCHER ${LOCKSTEP_CCACHE})
  endif()
endif()

# Appends `flag` to the named list if the compiler takes it without a warning.
include(CheckCXXCompilerFlag)
function(lockstep_add_if_supported list_name flag)
  string(MAKE_C_IDENTIFIER LOCKSTEP_SUPPORTS${flag} supported)
  set(CMAKE_REQUIRED_FLAGS -Werror)
  set(CMAKE_REQUIRED_QUIET ON)
  check_cxx_compiler_flag(${flag} ${supported})
  if(${supported})
    set(${list_name} ${${list_name}} ${flag} PARENT_SCOPE)
  endif()
endfunction()

# Where a product and a sum fuse is our choice, not the compiler's: it changes the bits.
if(MSVC)
  # 4068 and 5030 are about the hints for other compilers, and 4996 about getenv and the like.
  set(cxx_options /fp:precise /utf-8 /Zc:preprocessor /bigobj /wd4068 /wd5030 /wd4996)
else()
  set(cxx_options -ffp-contract=off)
  lockstep_add_if_supported(cxx_options -fno-semantic-interposition)  # Apple's clang lacks it.
  list(APPEND cxx_options -Wall -Wextra -Wno-missing-field-initializers)
endif()
if(LOCKSTEP_WERROR)
  list(APPEND cxx_options $<IF:$<BOOL:${MSVC}>,/WX,-Werror>)
endif()
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Here GCC cannot align the stack for AVX, yet spills to it as if it had.
  list(APPEND cxx_options -Wa,-muse-unaligned-vector-move -Wa,-mbig-obj)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  list(APPEND cxx_options -Wno-restrict)  # GCC 12 warns falsely inside std::string.
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # It takes the sources that a unity build joins for headers.
  list(APPEND cxx_options $<$<BOOL:$<TARGET_PROPERTY:UNITY_BUILD>>:-Wno-subobject-linkage>)
endif()
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  list(APPEND cxx_options -O2)  # Inside a project that chose no build type.
endif()
if(LOCKSTEP_SANITIZE)
  list(APPEND cxx_options -fsanitize=${LOCKSTEP_SANITIZE} -fno-sanitize-recover=all
                          -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${LOCKSTEP_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")

# Gives a folder a second name. Windows lets only some users make a symbolic link, and all a junction.
function(lockstep_link_folder folder link)
  if(NOT CMAKE_HOST_WIN32)
    file(CREATE_LINK ${folder} ${link} SYMBOLIC)
  elseif(NOT EXISTS ${link})
    cmake_path(NATIVE_PATH folder folder)
    cmake_path(NATIVE_PATH link link)
    execute_process(COMMAND cmd /c mklink /J ${link} ${folder} OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  endif()
endfunction()

set(LOCKSTEP_LAYERS kernels tensor autograd nn dist)
set(LOCKSTEP_SYSTEM posix)  # The side of kernels/os and dist/os.
if(WIN32)
  set(LOCKSTEP_SYSTEM windows)
endif()
set(LOCKSTEP_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${LOCKSTEP_INCLUDE_DIR}/lockstep)
foreach(layer IN LISTS LOCKSTEP_LAYERS)
  lockstep_link_folder(${PROJECT_SOURCE_DIR}/${layer} ${LOCKSTEP_INCLUDE_DIR}/lockstep/${layer})
endforeach()
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/dist/lockstep.h ${LOCKSTEP_INCLUDE_DIR}/lockstep/lockstep.h
     SYMBOLIC COPY_ON_ERROR)

# Adds the files that match the patterns to `target`.
function(lockstep_sources target)
  file(GLOB files CONFIGURE_DEPENDS ${ARGN})
  target_sources(${target} PRIVATE ${files})
endfunction()
