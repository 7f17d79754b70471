// Open files, and a limit on how many one thread keeps.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/errors.h"

namespace fastconv::cpu {

class Descriptor {
 public:
  Descriptor(const std::string& path, int flags) : number_(::open(path.c_str(), flags | O_CLOEXEC)) {
    if (number_ < 0) throw FileError(errno, path);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  operator int() const { return number_; }

  // False, with errno set, if the system reports a failure.
  bool close() { return number_ < 0 || ::close(std::exchange(number_, -1)) == 0 || errno == EINTR; }

 private:
  int number_;
};

// What one thread has open, by buffer. It keeps few, however many files a job has. Each file that has to be
// opened again makes room for one more, up to `most`, so that a merge of many ranks soon has all of them
// open.
template <class File>
class OpenFiles {
 public:
  // `retire` is called with each file that is dropped to make room, or by `clear`.
  explicit OpenFiles(
      size_t most, std::function<void(File&)> retire = [](File&) {})
      : most_(most), retire_(std::move(retire)) {}

  void clear() {
    while (!files_.empty()) drop_oldest();
  }

  template <class Open>
  std::shared_ptr<File> get(int buffer, Open open) {
    const auto found = std::find_if(files_.rbegin(), files_.rend(),
                                    [&](const Entry& entry) { return entry.buffer == buffer; });
    if (found != files_.rend()) {
      std::rotate(files_.rbegin(), found, found + 1);
      return files_.back().file;
    }
    const bool is_new = seen_.insert(buffer).second;
    if (!is_new && room_ < most_) ++room_;
    if (files_.size() == room_) drop_oldest();
    try {
      files_.push_back({buffer, open()});
    } catch (const FileError& error) {
      if (error.code != EMFILE || files_.empty()) throw;
      most_ = room_ = std::max<size_t>(files_.size() / 2, 1);  // The program has few to spare.
      clear();
      files_.push_back({buffer, open()});
    }
    return files_.back().file;
  }

 private:
  struct Entry {
    int buffer;
    std::shared_ptr<File> file;
  };

  void drop_oldest() {
    retire_(*files_.front().file);
    files_.erase(files_.begin());
  }

  size_t most_, room_ = 4;
  std::function<void(File&)> retire_;
  std::vector<Entry> files_;  // Most recently used last.
  std::set<int> seen_;
};

}  // namespace fastconv::cpu
