#include "host/source_file.h"

#include <sys/stat.h>
#include <sys/uio.h>

#include <optional>
#include <random>

#include "host/descriptor.h"

namespace fastconv::cpu {
namespace {

// Reading through 2 kB of the page cache costs about as much as one more system call.
constexpr Pace kCached{2048};

// A disk passes over 64 kB in the time that it takes to start another request.
constexpr Pace kDirect{64 << 10, 4 << 20, 8, 4096};

constexpr int64_t kSmallestDirectFile = 16 << 20;

// Also false where the system cannot tell.
bool is_uncached([[maybe_unused]] int descriptor, [[maybe_unused]] int64_t offset) {
#ifdef RWF_NOWAIT
  char byte;
  const iovec probe{&byte, 1};
  return preadv2(descriptor, &probe, 1, offset, RWF_NOWAIT) < 0 && errno == EAGAIN;
#else
  return false;
#endif
}

// A probe brings its page into the cache, so the places are drawn anew each time.
bool is_cold([[maybe_unused]] const FileIdentity& file) {
#ifdef __linux__
  constexpr int kProbes = 16, kMostHits = 4;
  const Descriptor descriptor(file.path, O_RDONLY);
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
  std::minstd_rand generator(std::random_device{}());
  std::uniform_int_distribution<int64_t> places(0, file.size - 1);
  int hits = 0;
  for (int probe = 0; probe < kProbes && hits <= kMostHits; ++probe)
    hits += !is_uncached(descriptor, places(generator));
  return hits <= kMostHits;
#else
  return false;
#endif
}

class FileReader final : public Reader {
 public:
  FileReader(const FileIdentity& file, bool direct) : file_(file), cached_(file.path, O_RDONLY) {
    check_identity(cached_);
    if (direct) open_direct();
  }

  void read(const std::vector<Range>& ranges) override {
    for (const Range& range : ranges) {
      if (!read_direct(range)) read_cached(range);
    }
  }

  void expect([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t size) override {
#ifdef RWF_NOWAIT
    constexpr int64_t kHintBytes = 128 << 10;  // The system cuts a longer hint to its read-ahead window.
    char byte;
    const iovec probe{&byte, 1};
    if (preadv2(cached_, &probe, 1, offset + size / 2, RWF_NOWAIT) >= 0) return;
    for (int64_t at = 0; at < size; at += kHintBytes)
      posix_fadvise(cached_, offset + at, std::min(kHintBytes, size - at), POSIX_FADV_WILLNEED);
#endif
  }

 private:
  void check_identity(int descriptor) const {
    struct stat status;
    if (fstat(descriptor, &status) != 0) throw FileError(errno, file_.path);
    if (uint64_t(status.st_dev) != file_.device || status.st_ino != file_.inode)
      throw ReplacedFile(file_.path);
  }

  void open_direct() {
#ifdef O_DIRECT
    try {
      check_identity(direct_.emplace(file_.path, O_RDONLY | O_DIRECT));
    } catch (const FileError&) {  // Not every file system offers it.
      direct_.reset();
    }
#endif
  }

  // After any failure the range is read again through the cache, which reports the cause if it lasts.
  bool read_direct(const Range& range) const {
    const bool is_aligned =
        (range.offset | range.size | reinterpret_cast<int64_t>(range.dst)) % kDirect.alignment == 0;
    return direct_ && is_aligned && pread(*direct_, range.dst, range.size, range.offset) == range.size;
  }

  void read_cached(const Range& range) const {
    for (int64_t done = 0; done < range.size;) {
      const ssize_t count = pread(cached_, range.dst + done, range.size - done, range.offset + done);
      if (count == 0) throw ShortFile(file_.path);
      if (count < 0 && errno != EINTR) throw FileError(errno, file_.path);
      done += std::max<ssize_t>(count, 0);
    }
  }

  const FileIdentity& file_;
  Descriptor cached_;
  std::optional<Descriptor> direct_;
};

class SourceFile final : public Source {
 public:
  SourceFile(FileIdentity file, Pace how) : Source(how), file_(std::move(file)) {}

  std::unique_ptr<Reader> open() const override {
    return std::make_unique<FileReader>(file_, pace.is_slow());
  }

 private:
  FileIdentity file_;
};

}  // namespace

std::shared_ptr<const Source> source_file(FileIdentity identity, bool may_bypass_cache) {
  const bool direct = may_bypass_cache && identity.size >= kSmallestDirectFile && is_cold(identity);
  return std::make_shared<SourceFile>(std::move(identity), direct ? kDirect : kCached);
}

}  // namespace fastconv::cpu
