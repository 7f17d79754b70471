#include "host/source_file.h"

#include <sys/stat.h>
#include <sys/uio.h>

#include <optional>
#include <random>

#include "host/descriptor.h"
#include "host/memory.h"

namespace fastconv::cpu {
namespace {

// Reading through 8 kB of the page cache costs about as much as one more system call.
constexpr Pace kCached{8 << 10};

// A disk passes over 64 kB in the time that it takes to start another request.
constexpr Pace kCold{64 << 10, 4 << 20, 8, 4096, true};

constexpr int64_t kSmallestColdFile = 16 << 20;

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

// Waits until a range is in the page cache. Ordinary reads and hints would put it there in small pages, which
// takes twice the CPU, and breaks up the disk's requests. It is only a hint: the mapping is never touched.
void cache_in_huge_pages([[maybe_unused]] int descriptor, [[maybe_unused]] const Range& range) {
#ifdef __linux__
  constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ: older headers lack it, older kernels refuse it.
  const int64_t begin = range.offset / kHugePage * kHugePage, size = range.offset + range.size - begin;
  void* mapping = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, begin);
  if (mapping == MAP_FAILED) return;
  // Without MADV_RANDOM, the system would also read the huge page that follows each.
  for (const int advice : {MADV_HUGEPAGE, MADV_RANDOM, kPopulateRead}) {
    if (madvise(mapping, size, advice) != 0) break;
  }
  munmap(mapping, size);
#endif
}

class FileReader final : public Reader {
 public:
  FileReader(const FileIdentity& file, WhenCold way) : file_(file), way_(way), cached_(file.path, O_RDONLY) {
    check_identity(cached_);
    if (way == WhenCold::direct) open_direct();
  }

  void read(const std::vector<Range>& ranges) override {
    for (const Range& range : ranges) {
      if (way_ == WhenCold::into_cache) cache_in_huge_pages(cached_, range);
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
        (range.offset | range.size | reinterpret_cast<int64_t>(range.dst)) % kCold.alignment == 0;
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
  WhenCold way_;
  Descriptor cached_;
  std::optional<Descriptor> direct_;
};

class SourceFile final : public Source {
 public:
  SourceFile(FileIdentity file, WhenCold way)
      : Source(way == WhenCold::as_needed ? kCached : kCold), file_(std::move(file)), way_(way) {}

  std::unique_ptr<Reader> open() const override { return std::make_unique<FileReader>(file_, way_); }

 private:
  FileIdentity file_;
  WhenCold way_;
};

}  // namespace

std::shared_ptr<const Source> source_file(FileIdentity identity, WhenCold when_cold) {
  const bool reads_ahead =
      when_cold != WhenCold::as_needed && identity.size >= kSmallestColdFile && is_cold(identity);
  return std::make_shared<SourceFile>(std::move(identity), reads_ahead ? when_cold : WhenCold::as_needed);
}

}  // namespace fastconv::cpu
