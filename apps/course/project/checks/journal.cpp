#include "checks/journal.h"

#include <chrono>
#include <cmath>
#include <iomanip>

namespace course {
namespace {

std::filesystem::path journal_path(const std::filesystem::path& folder, int rank) {
  return folder / ("journal" + std::to_string(rank));
}

// A stream cannot read NaN or infinity back.
float readable(float value) { return std::isfinite(value) ? value : 0; }

bool read_entry(std::istream& file, Entry& entry) {
  int kind = 0;
  size_t watched = 0;
  file >> kind >> std::quoted(entry.text) >> std::quoted(entry.site);
  for (Transfer* part : {&entry.sent, &entry.received}) {
    file >> part->peer >> part->numbers >> part->bytes;
  }
  file >> entry.number >> entry.seconds >> entry.first_sent >> watched;
  entry.kind = static_cast<Entry::Kind>(kind);
  entry.watched.resize(watched);
  for (float& value : entry.watched) file >> value;
  char end = 0;  // Missing if the rank is still writing this entry.
  return file >> end && end == ';';
}

}  // namespace

Journal::Journal(const std::filesystem::path& folder, int rank)
    : file_(journal_path(folder, rank)) {
  if (!file_) throw lockstep::Error("cannot write to " + folder.string());
  file_.precision(17);
}

void Journal::write(Entry entry) {
  const std::lock_guard lock(mutex_);
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  entry.seconds = std::chrono::duration<double>(now).count();
  if (watched_.defined()) entry.watched = watched_.to_vector();
  file_ << entry.kind << ' ' << std::quoted(entry.text) << ' ' << std::quoted(entry.site) << ' ';
  for (const Transfer& part : {entry.sent, entry.received}) {
    file_ << part.peer << ' ' << part.numbers << ' ' << part.bytes << ' ';
  }
  file_ << entry.number << ' ' << entry.seconds << ' ' << readable(entry.first_sent) << ' '
        << entry.watched.size();
  for (const float value : entry.watched) file_ << ' ' << readable(value);
  file_ << " ;" << std::endl;
  ++length_;
}

Journals read_journals(const std::filesystem::path& folder, int ranks) {
  Journals journals(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    std::ifstream file(journal_path(folder, rank));
    for (Entry entry; read_entry(file, entry);) journals[rank].push_back(entry);
  }
  return journals;
}

}  // namespace course
