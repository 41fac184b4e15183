// `lockstep course new`: copies the course, which lies beside this program, for a student.

#include "apps/cli/refuse.h"
#include "apps/commands/commands.h"
#include "lockstep/dist/launch.h"
#include "lockstep/kernels/log.h"
#include "lockstep/kernels/os.h"
#include "lockstep/tensor/file.h"

namespace lockstep::apps {
namespace {

void copy_course(const std::filesystem::path& prefix, const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  const fs::path course = prefix / "share/lockstep/course";
  if (!fs::exists(course / "CMakeLists.txt")) {
    refuse<Error>(
        "the course is not at {}. Run the lockstep of a whole installation or build folder",
        course.string());
  }
  if (fs::exists(folder) && !(fs::is_directory(folder) && fs::is_empty(folder))) {
    refuse("{} exists and is not an empty folder, so it was left alone. Name a new folder",
           folder.string());
  }
  fs::create_directories(folder);
  // Entry by entry, since a copied folder would be as read-only as the installation is.
  for (const auto& entry : fs::recursive_directory_iterator(course)) {
    if (entry.path() == course / "manual") continue;
    const fs::path copy = folder / entry.path().lexically_relative(course);
    entry.is_directory() ? fs::create_directory(copy) : fs::copy_file(entry.path(), copy);
    fs::permissions(copy, fs::perms::owner_write, fs::perm_options::add);
  }

  constexpr std::string_view kMark = "@LOCKSTEP_PREFIX@";
  std::string build_file(map_file(folder / "CMakeLists.txt").view());
  build_file.replace(build_file.find(kMark), kMark.size(), prefix.generic_string());
  write_file_atomically(folder / "CMakeLists.txt", build_file);

  // The pages link to the lessons through it. Not every system or drive has links.
  std::error_code error;
  const fs::path manual = os::canonical(prefix / "share/doc/lockstep/docs");
  fs::create_directory_symlink(manual, folder / "manual", error);
  if (error) fs::copy(manual, folder / "manual", fs::copy_options::recursive, error);
  if (error) log_notice("the pages' links to the manual will not work: " + error.message());
}

}  // namespace

void add_course(cli::Command& parent, const char* invoked_as) {
  cli::Command& course = parent.subcommand("course", "Build DDP yourself, in ten exercises");
  cli::Command& command =
      course.subcommand("new", "Write the exercises and their checks to a folder");
  auto& folder = command.state<std::filesystem::path>();
  command.flag("folder", folder, "A new or empty folder").value_name("DIR").required();
  command.action([&folder, invoked_as] {
    if (folder.empty()) refuse("the folder's name is empty. Name a new folder");
    try {
      copy_course(dist::own_program(invoked_as).parent_path().parent_path(), folder);
    } catch (const std::filesystem::filesystem_error& error) {
      refuse("cannot write the course to {}: {}. Name a folder that you may write to",
             folder.string(), error.code().message());
    }
    fmt::print("Wrote the course to {0}. Read {1}, and run ./course in that folder.\n",
               folder.string(), (folder / "README.md").string());
  });

  cli::Command& check = course.subcommand("check", "Points to ./course, which runs the checks");
  auto& exercise = check.state<std::string>();
  check.flag("exercise", exercise, "Its name or number").value_name("EXERCISE");
  check.action([&exercise] {
    refuse("the checks are in the folder that `lockstep course new` wrote. Run `./course{}` there",
           exercise.empty() ? "" : " check " + exercise);
  });
}

}  // namespace lockstep::apps
