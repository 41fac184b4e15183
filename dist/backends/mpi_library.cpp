#include "lockstep/dist/backends/mpi_library.h"

#include <atomic>
#include <cstdlib>

#include "lockstep/dist/backends/backends.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os/loader.h"

namespace lockstep::dist::detail {
namespace {

std::atomic<bool> mpi_is_started{false}, mpi_is_abandoned{false};

// By name first, so that the loader's search path can choose among installations. Its plug-ins
// need its symbols.
void* open_mpi_library() {
  std::string problem;
  for (const char* file : {LOCKSTEP_MPI_NAME, LOCKSTEP_MPI_PATH}) {
    if (void* library = os::load_library(file, /*global=*/true, problem)) return library;
  }
  fail<InputError>("cannot load MPI: {}. Install it, or use another back end", problem);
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

class MpiStore final : public AddressStore {
 public:
  std::string name() const override { return "MPI"; }

  void publish(const std::string& published) override { broadcast(published_ = published); }
  std::string read() override { return published_.empty() ? broadcast(published_) : published_; }

 private:
  static const std::string& broadcast(std::string& text) {
    auto size = static_cast<int>(text.size());
    LOCKSTEP_MPI(MPI_Bcast, &size, 1, MPI_INT, 0, MPI_COMM_WORLD);
    text.resize(size);
    LOCKSTEP_MPI(MPI_Bcast, text.data(), size, MPI_BYTE, 0, MPI_COMM_WORLD);
    return text;
  }

  std::string published_;
};

}  // namespace

void* mpi_symbol(const char* name) {
  static void* const library = open_mpi_library();
  // A program that links MPI itself may hold its own copy of the library's variables.
  void* symbol = os::find_symbol(nullptr, name);
  if (symbol == nullptr) symbol = os::find_symbol(library, name);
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

std::unique_ptr<AddressStore> make_mpi_store(const Settings& settings) {
  require_mpi(settings);
  return std::make_unique<MpiStore>();
}

void abandon_mpi() { mpi_is_abandoned = mpi_is_started.load(); }

}  // namespace lockstep::dist::detail
