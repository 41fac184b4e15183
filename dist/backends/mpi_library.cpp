#include "lockstep/dist/backends/mpi_library.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>

#include "lockstep/dist/backends/mpi.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

std::atomic<bool> mpi_is_started{false}, mpi_is_abandoned{false};

// By name first, so that the loader's search path can choose among installations. Its plug-ins
// need its symbols, hence RTLD_GLOBAL.
void* open_mpi_library() {
  void* library = dlopen(LOCKSTEP_MPI_NAME, RTLD_LAZY | RTLD_GLOBAL);
  if (library == nullptr) library = dlopen(LOCKSTEP_MPI_PATH, RTLD_LAZY | RTLD_GLOBAL);
  if (library != nullptr) return library;
  fail<InputError>("cannot load MPI: {}. Install it, or use another back end", dlerror());
}

void finalize_mpi() {
  int finalized = 0;
  LOCKSTEP_MPI_FUNCTION(MPI_Finalized)(&finalized);
  if (!finalized && !mpi_is_abandoned) LOCKSTEP_MPI_FUNCTION(MPI_Finalize)();
}

// A program that started MPI itself also ends it.
int start_mpi() {
  int started = 0, level = 0;
  LOCKSTEP_MPI(MPI_Initialized, &started);
  if (started) {
    LOCKSTEP_MPI(MPI_Query_thread, &level);
  } else {
    LOCKSTEP_MPI(MPI_Init_thread, nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
    std::atexit(finalize_mpi);
  }
  mpi_is_started = true;
  return started && level < MPI_THREAD_MULTIPLE ? MPI_THREAD_SINGLE : level;
}

class MpiBoard final : public Noticeboard {
 public:
  std::string name() const override { return "MPI"; }

  void post(const std::string& posting) override {
    posting_ = posting;
    broadcast();
  }

  std::string read() override {
    if (posting_.empty()) broadcast();
    return posting_;
  }

 private:
  void broadcast() {
    auto size = static_cast<int>(posting_.size());
    LOCKSTEP_MPI(MPI_Bcast, &size, 1, MPI_INT, 0, MPI_COMM_WORLD);
    posting_.resize(size);
    LOCKSTEP_MPI(MPI_Bcast, posting_.data(), size, MPI_BYTE, 0, MPI_COMM_WORLD);
  }

  std::string posting_;
};

}  // namespace

void* mpi_symbol(const char* name) {
  static void* const library = open_mpi_library();
  // A program that links MPI itself may hold its own copy of the library's variables.
  void* symbol = dlsym(RTLD_DEFAULT, name);
  if (symbol == nullptr) symbol = dlsym(library, name);
  LOCKSTEP_REQUIRE(symbol != nullptr, "the MPI library lacks {}: build again against this MPI",
                   name);
  return symbol;
}

void check_mpi_result(int code, const char* function) {
  if (code == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  LOCKSTEP_MPI_FUNCTION(MPI_Error_string)(code, text, &length);
  fail("{} failed: {}", function, text);
}

int mpi_thread_level() {
  static const int level = start_mpi();
  return level;
}

void require_mpi(const Settings& settings) {
  const std::string& launcher = settings.launcher;
  if (settings.world_size > 1 &&
      (launcher == "lockstep" || launcher == "torchrun" || launcher == "environment") &&
      !std::getenv("OMPI_COMM_WORLD_SIZE") && !std::getenv("PMI_SIZE") &&
      !std::getenv("PMIX_RANK")) {
    fail<InputError>(
        "the mpi back end needs MPI's own launcher: start the job with "
        "`mpirun -n {} PROGRAM`, or use another back end",
        settings.world_size);
  }
  LOCKSTEP_REQUIRE(!mpi_is_abandoned, "MPI cannot be used again after a failure: restart the job");
  mpi_thread_level();
  int rank = 0, size = 0;
  LOCKSTEP_MPI(MPI_Comm_rank, MPI_COMM_WORLD, &rank);
  LOCKSTEP_MPI(MPI_Comm_size, MPI_COMM_WORLD, &size);
  if (rank == settings.rank && size == settings.world_size) return;
  abandon_mpi();
  fail<InputError>(
      "this is rank {} of {}, but MPI calls it rank {} of {}. Use the launcher of the MPI that "
      "Lockstep was built with ({})",
      settings.rank, settings.world_size, rank, size, LOCKSTEP_MPI_PATH);
}

std::unique_ptr<Noticeboard> make_mpi_board(const Settings& settings) {
  require_mpi(settings);
  return std::make_unique<MpiBoard>();
}

void abandon_mpi() { mpi_is_abandoned = mpi_is_started.load(); }

}  // namespace lockstep::dist::detail
