# Only `./dev bench` builds these.
add_custom_target(bench_peers)

add_executable(matmul_peer matmul_peer.cpp)
target_link_libraries(matmul_peer PRIVATE lockstep ${LOCKSTEP_FMT} ${LOCKSTEP_EIGEN})
set(options -O3 -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
lockstep_add_if_supported(options -march=native)  # Apple's clang may lack it on Arm.
target_compile_options(matmul_peer PRIVATE ${options})
add_dependencies(bench_peers matmul_peer)

if(TARGET app_models)
  add_executable(pictures_peer pictures_peer.cpp)
  target_link_libraries(pictures_peer PRIVATE app_models app_cli lockstep)
endif()

if(LOCKSTEP_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(TARGET MPI::MPI_CXX)
  add_executable(mpi_peer mpi_peer.cpp)
  target_link_libraries(mpi_peer PRIVATE MPI::MPI_CXX)
  add_dependencies(bench_peers mpi_peer)
endif()
