#pragma once

// Each rank writes down every call before it makes it. The journals of all ranks then tell who
// waits for whom, even while the ranks hang.

#include <lockstep/tensor/tensor.h>

#include <filesystem>
#include <fstream>
#include <mutex>

namespace course {

struct Transfer {
  int peer = -1;  // -1: there is none.
  int64_t numbers = 0, bytes = 0;
};

struct Entry {
  enum Kind {
    message,     // A send, a recv or both.
    collective,  // Its start. `sent` has its size.
    wait,        // For the collective of that `number`.
    mark,        // A point of interest to a check.
    // The last entry is one of these.
    done,
    blank,
    mistake,  // Found by a check.
    error,    // Thrown by the student's code.
    lost,     // The library ended a call, most often because of another rank.
  };
  Kind kind = done;
  std::string text, site;
  Transfer sent, received;
  int number = 0;
  double seconds = 0;
  // Only when drawing: the first number sent, and all of the watched tensor before the call.
  float first_sent = 0;
  std::vector<float> watched;
};

using Journals = std::vector<std::vector<Entry>>;  // By rank.

class Journal {
 public:
  Journal(const std::filesystem::path& folder, int rank);
  void write(Entry entry);
  int length() const { return length_; }
  void watch(const lockstep::Tensor& data) { watched_ = data; }

 private:
  std::mutex mutex_;
  std::ofstream file_;
  int length_ = 0;
  lockstep::Tensor watched_;
};

// As far as they have been written.
Journals read_journals(const std::filesystem::path& folder, int ranks);

}  // namespace course
