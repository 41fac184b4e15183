#pragma once

#include <mpi.h>

// Linking MPI would cost every program its start-up time and memory, so its library is opened on
// first use. The header gives us the types, and the loader the functions.
namespace lockstep::dist::detail {

// Throws if the library or the symbol is missing.
void* mpi_symbol(const char* name);
void check_mpi_result(int code, const char* function);
// Of MPI_Init_thread.
int mpi_thread_level();

}  // namespace lockstep::dist::detail

// In Open MPI, constants such as MPI_COMM_WORLD are the addresses of variables in the library.
#ifdef OMPI_PREDEFINED_GLOBAL
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, global)                                \
  [] {                                                                      \
    static void* const found = lockstep::dist::detail::mpi_symbol(#global); \
    return static_cast<type>(found);                                        \
  }()
#endif

#define LOCKSTEP_MPI_FUNCTION(name)                                       \
  [] {                                                                    \
    static void* const found = lockstep::dist::detail::mpi_symbol(#name); \
    return reinterpret_cast<decltype(&(name))>(found);                    \
  }()

// LOCKSTEP_MPI(MPI_Barrier, communicator) throws if the call fails.
#define LOCKSTEP_MPI(name, ...) \
  lockstep::dist::detail::check_mpi_result(LOCKSTEP_MPI_FUNCTION(name)(__VA_ARGS__), #name)
