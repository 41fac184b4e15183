# Installs the library with its CMake and pkg-config files, the programs and the docs; and packs them.
option(LOCKSTEP_INSTALL "Add install rules" ${PROJECT_IS_TOP_LEVEL})
if(NOT LOCKSTEP_INSTALL)
  return()
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(generated ${PROJECT_BINARY_DIR}/package)

# The library is static, so its users link what it needs too. What came from the system they find
# again; what was fetched, and the static CUDA runtime, is installed beside it.
target_link_libraries(lockstep PRIVATE
  ${LOCKSTEP_FMT} ${LOCKSTEP_ZLIB} Threads::Threads ${CMAKE_DL_LIBS})
set(exported lockstep)
set(config_dependencies "find_dependency(Threads)\n")
set(pc_libraries -llockstep)
set(build_links "")
macro(lockstep_installed_dependency target package pc_module deb_package)
  if("${target}" MATCHES "^lockstep_")
    list(APPEND exported ${target})
    list(APPEND pc_libraries -l${target})
    list(APPEND build_links $<TARGET_FILE:${target}>)
  else()
    list(APPEND build_links ${target})
    string(APPEND config_dependencies "find_dependency(${package})\n")
    string(APPEND pc_requires " ${pc_module}")
    list(APPEND deb_depends ${deb_package})
  endif()
endmacro()
lockstep_installed_dependency(${LOCKSTEP_FMT} fmt fmt libfmt-dev)
lockstep_installed_dependency(${LOCKSTEP_ZLIB} ZLIB zlib zlib1g-dev)

if(WIN32)
  list(APPEND build_links ${LOCKSTEP_WINDOWS_LIBRARIES})
  list(TRANSFORM LOCKSTEP_WINDOWS_LIBRARIES REPLACE "^([^-].*)" "-l\\1" OUTPUT_VARIABLE flags)
  list(APPEND pc_libraries ${flags})
  install(FILES kernels/os/windows/utf8.manifest kernels/os/windows/utf8.rc DESTINATION share/lockstep)
  # The zip's user has no zlib, so it brings the one that it was linked with.
  if(CMAKE_CROSSCOMPILING AND ZLIB_FOUND)
    install(FILES ${ZLIB_LIBRARY_RELEASE} TYPE LIB)
    install(FILES ${ZLIB_INCLUDE_DIR}/zlib.h ${ZLIB_INCLUDE_DIR}/zconf.h TYPE INCLUDE)
    string(PREPEND config_dependencies
           "list(APPEND CMAKE_PREFIX_PATH \"\${CMAKE_CURRENT_LIST_DIR}/../../..\")\n")
  endif()
endif()

if(TARGET lockstep_cuda)
  get_target_property(cudart CUDA::cudart_static IMPORTED_LOCATION)
  file(REAL_PATH ${cudart} cudart_file)
  install(FILES ${cudart_file} DESTINATION ${CMAKE_INSTALL_LIBDIR} RENAME liblockstep_cudart.a)
  set(installed $<INSTALL_PREFIX>/${CMAKE_INSTALL_LIBDIR}/liblockstep_cudart.a)
  get_target_property(links lockstep INTERFACE_LINK_LIBRARIES)
  string(REPLACE ${cudart} $<BUILD_INTERFACE:${cudart}>$<INSTALL_INTERFACE:${installed}>
         links "${links}")
  set_target_properties(lockstep PROPERTIES INTERFACE_LINK_LIBRARIES "${links}")
  list(APPEND pc_libraries -llockstep_cudart -lrt)
  list(APPEND build_links ${cudart} rt)
endif()

install(TARGETS ${exported} EXPORT lockstep-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
foreach(folder IN LISTS LOCKSTEP_LAYERS ITEMS nn/data)
  file(GLOB headers CONFIGURE_DEPENDS ${folder}/*.h)
  list(REMOVE_ITEM headers ${PROJECT_SOURCE_DIR}/dist/lockstep.h)
  install(FILES ${headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lockstep/${folder})
endforeach()
install(FILES dist/lockstep.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lockstep)
if(LOCKSTEP_APPS)
  install(TARGETS lockstep_command toy_ddp)
  if(WIN32)  # Whoever has the zip may have no compiler.
    install(TARGETS ${LOCKSTEP_LESSONS})
  endif()
  install(DIRECTORY ${PROJECT_BINARY_DIR}/share/lockstep DESTINATION share USE_SOURCE_PERMISSIONS)
endif()
install(CODE "set(manual_root [[${PROJECT_SOURCE_DIR}]])
              set(manual_folder [[${CMAKE_INSTALL_DOCDIR}]])")
install(SCRIPT cmake/install_manual.cmake)

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/lockstep)
install(EXPORT lockstep-targets NAMESPACE lockstep:: DESTINATION ${config_folder})
file(CONFIGURE OUTPUT ${generated}/lockstep-config.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
@config_dependencies@include(${CMAKE_CURRENT_LIST_DIR}/lockstep-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/lockstep-apps.cmake OPTIONAL)
]])
write_basic_package_version_file(${generated}/lockstep-config-version.cmake
                                 COMPATIBILITY SameMajorVersion)
install(FILES ${generated}/lockstep-config.cmake ${generated}/lockstep-config-version.cmake
        DESTINATION ${config_folder})

# find_package also takes the build folder, for the library alone.
list(APPEND build_links Threads::Threads ${CMAKE_DL_LIBS})
string(CONFIGURE [[
include(CMakeFindDependencyMacro)
@config_dependencies@if(NOT TARGET lockstep::lockstep)
  add_library(lockstep::lockstep STATIC IMPORTED)
  set_target_properties(lockstep::lockstep PROPERTIES
    IMPORTED_LOCATION "$<TARGET_FILE:lockstep>"
    INTERFACE_COMPILE_FEATURES cxx_std_20
    INTERFACE_INCLUDE_DIRECTORIES "@LOCKSTEP_INCLUDE_DIR@"
    INTERFACE_LINK_LIBRARIES "@build_links@")
  include(${CMAKE_CURRENT_LIST_DIR}/lockstep-manifest.cmake OPTIONAL)
endif()
]] build_config @ONLY)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CONFIGURATION_TYPES)
  file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/lockstep-config.cmake CONTENT "${build_config}")
  file(COPY ${generated}/lockstep-config-version.cmake DESTINATION ${PROJECT_BINARY_DIR})
endif()

# Relative to the file itself, so that an installed tree can be moved.
file(RELATIVE_PATH pc_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(TRANSFORM CMAKE_DL_LIBS PREPEND -l OUTPUT_VARIABLE pc_dl)
list(JOIN pc_libraries " " pc_libraries)
file(CONFIGURE OUTPUT ${generated}/lockstep.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@pc_include@

Name: lockstep
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Requires:@pc_requires@
Cflags: -I${includedir}
Libs: -L${libdir} @pc_libraries@ -pthread @pc_dl@
]])
install(FILES ${generated}/lockstep.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(TARGET app_models)
  include(cmake/install_apps.cmake)
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  find_program(LOCKSTEP_SHLIBDEPS dpkg-shlibdeps)
  if(LOCKSTEP_SHLIBDEPS)
    list(APPEND CPACK_GENERATOR DEB)
  endif()
  set(CPACK_PACKAGE_CONTACT "The Lockstep project")
  set(CPACK_PACKAGE_DESCRIPTION "The lockstep command, toy_ddp, and the library with its headers.")
  set(CPACK_PACKAGE_FILE_NAME lockstep-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_STRIP_FILES ON)
  set(CPACK_SOURCE_IGNORE_FILES /build/ /\\.git/ /runs/)
  set(CPACK_VERBATIM_VARIABLES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION science)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  list(JOIN deb_depends ", " CPACK_DEBIAN_PACKAGE_DEPENDS)
  include(CPack)
endif()
