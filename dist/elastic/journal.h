#pragma once

#include <string>

#include "lockstep/dist/wire/wire.h"

namespace lockstep::dist::detail {

// What each of a Trainer's steps and calls gave, in order. Every rank's journal is the beginning of
// the longest one's. A rank that is behind, by one step or by the whole run, receives the rest, and
// its program reads the results there instead of computing them.
class Journal {
 public:
  struct Entry {
    uint8_t kind = 0;
    int64_t step = 0, batches = 0;  // Where the run was afterwards.
    std::string result;
    auto fields() { return std::tie(kind, step, batches, result); }
  };

  // In bytes.
  size_t size() const { return bytes_.size(); }
  std::string_view after(size_t size) const { return std::string_view(bytes_).substr(size); }
  void extend(std::string_view rest) { bytes_ += rest; }

  bool has_unread() const { return read_ < bytes_.size(); }
  Entry read() {
    Entry entry;
    std::string_view rest = after(read_);
    read_ = decode_from(rest, entry) ? bytes_.size() - rest.size() : bytes_.size();
    return entry;
  }
  // Only once all has been read.
  void write(Entry entry) {
    encode_into(bytes_, entry);
    read_ = bytes_.size();
  }

 private:
  std::string bytes_;
  size_t read_ = 0;
};

}  // namespace lockstep::dist::detail
