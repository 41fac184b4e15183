file(GLOB sources CONFIGURE_DEPENDS */*.cpp os/${LOCKSTEP_SYSTEM}/*.cpp)
list(FILTER sources EXCLUDE REGEX "/dist/backends/mpi[^/]*$")
target_sources(lockstep_core PRIVATE ${sources})

# Only MPI's header is compiled against. Its library is opened on first use.
if(LOCKSTEP_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI 3.0 QUIET COMPONENTS CXX)
  set(mpi_library ${MPI_CXX_LIBRARIES})
  list(FILTER mpi_library INCLUDE REGEX "/libmpi(ch)?\\.(so|dylib)")
endif()
if(NOT mpi_library)
  message(STATUS "Lockstep: building without the MPI back end")
  target_sources(lockstep_core PRIVATE backends/mpi_absent.cpp)
  set(LOCKSTEP_HAS_MPI OFF PARENT_SCOPE)
  return()
endif()

list(GET mpi_library 0 mpi_library)
file(REAL_PATH ${mpi_library} mpi_path)
get_filename_component(mpi_name ${mpi_path} NAME)
string(REGEX REPLACE "(\\.so\\.[0-9]+).*" "\\1" mpi_name ${mpi_name})
list(TRANSFORM MPI_CXX_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE mpi_options)
set(mpi_definitions ${MPI_CXX_COMPILE_DEFINITIONS}
    LOCKSTEP_MPI_NAME="${mpi_name}" LOCKSTEP_MPI_PATH="${mpi_path}")
target_sources(lockstep_core PRIVATE backends/mpi.cpp backends/mpi_library.cpp)
set_source_files_properties(backends/mpi.cpp backends/mpi_library.cpp TARGET_DIRECTORY lockstep_core
  PROPERTIES COMPILE_OPTIONS "${mpi_options}" COMPILE_DEFINITIONS "${mpi_definitions}")
set(LOCKSTEP_HAS_MPI ON PARENT_SCOPE)
