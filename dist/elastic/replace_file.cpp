// The writer makes a draft, sees that it still belongs to the job, and renames the draft. A
// successor first removes all older drafts. So wherever a writer was frozen, either it learns that
// it is out, or its draft is gone.
#include "lockstep/dist/ddp/replicas.h"
#include "lockstep/dist/elastic.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os.h"

namespace lockstep::dist {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDraftMark = ".draft-";

fs::path folder_around(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

void remove_drafts_before(int64_t generation, const fs::path& path) {
  const std::string prefix = path.filename().string() + kDraftMark;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_around(path), ignored)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(prefix)) continue;
    const std::string rest = name.substr(prefix.size());
    const auto number = detail::parse_integer(rest.substr(0, rest.rfind(".partial")));
    if (number && *number < generation) fs::remove(entry.path(), ignored);
  }
}

}  // namespace

void replace_file(const ProcessGroup& group, const fs::path& path,
                  const std::function<void(const fs::path&)>& write) {
  const auto as_writer = [&](const std::function<void()>& work) {
    detail::on_rank_zero(group, [&] {
      if (!path.empty()) work();
    });
  };
  if (!group.info().settings.elastic) return as_writer([&] { write(path); });

  const int64_t generation = group.info().generation;
  const fs::path draft = fmt::format("{}{}{}", path.string(), kDraftMark, generation);
  as_writer([&] {
    remove_drafts_before(generation, path);
    write(draft);
  });
  group.barrier();  // The call above may have ended on what the others sent long ago.
  as_writer([&] {
    const std::error_code error = os::rename_over(draft, path);
    LOCKSTEP_REQUIRE(!error, "cannot write {}: {}. Any earlier file of that name is unchanged.",
                     path.string(), error.message());
    remove_drafts_before(INT64_MAX, path);  // Those of an earlier job, which was killed.
    os::File(folder_around(path), os::File::Mode::read).sync();
  });
}

}  // namespace lockstep::dist
