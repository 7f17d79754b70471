#include "host/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "core/errors.h"
#include "host/memory.h"

#ifdef __linux__
#include <linux/magic.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#endif

namespace fastconv::cpu {
namespace {

constexpr size_t kOpenFiles = 4;

bool is_tmpfs([[maybe_unused]] int descriptor) {
#ifdef __linux__
  struct statfs info;
  return fstatfs(descriptor, &info) == 0 && info.f_type == TMPFS_MAGIC;
#else
  return false;
#endif
}

// The system runs one write to a file at a time, but page faults run side by side. Populating first reports
// a full file system, which a plain store would turn into SIGBUS. Returns false if nothing was written.
bool write_mapped([[maybe_unused]] int descriptor, [[maybe_unused]] int64_t offset,
                  [[maybe_unused]] int64_t size, [[maybe_unused]] const char* src) {
#ifdef __linux__
  const int64_t skew = offset % sysconf(_SC_PAGESIZE);
  void* mapping = mmap(nullptr, skew + size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, offset - skew);
  if (mapping == MAP_FAILED) return false;
  const bool populated = populate(reinterpret_cast<int64_t>(mapping), skew + size);
  if (populated) memcpy(static_cast<char*>(mapping) + skew, src, size);
  munmap(mapping, skew + size);
  return populated;
#else
  return false;
#endif
}

}  // namespace

Files::~Files() {
  for (const Open& file : open_) close(file.descriptor);
}

const Files::Open& Files::open(int buffer, bool writing) {
  const auto found =
      std::find_if(open_.begin(), open_.end(), [&](const Open& file) { return file.buffer == buffer; });
  if (found != open_.end()) {
    std::rotate(found, found + 1, open_.end());
    return open_.back();
  }
  if (open_.size() == kOpenFiles) {
    const Open oldest = open_.front();
    open_.erase(open_.begin());
    if (close(oldest.descriptor) != 0 && errno != EINTR) throw FileError(errno, buffers_[oldest.buffer].path);
  }
  const std::string& path = buffers_[buffer].path;
  const int descriptor = ::open(path.c_str(), (writing ? O_RDWR : O_RDONLY) | O_CLOEXEC);
  if (descriptor < 0) throw FileError(errno, path);
  open_.push_back({buffer, descriptor, writing && is_tmpfs(descriptor)});
  return open_.back();
}

void Files::read(int buffer, int64_t offset, int64_t size, char* dst) {
  const Buffer& source = buffers_[buffer];
  if (source.kind == Buffer::host) {
    memcpy(dst, reinterpret_cast<const char*>(source.address + offset), size);
    return;
  }
  const int descriptor = open(buffer, false).descriptor;
  for (int64_t done = 0; done < size;) {
    const ssize_t count = pread(descriptor, dst + done, size - done, offset + done);
    if (count == 0) throw ShortFile(source.path);
    if (count < 0 && errno != EINTR) throw FileError(errno, source.path);
    done += std::max<ssize_t>(count, 0);
  }
}

void Files::expect([[maybe_unused]] int buffer, [[maybe_unused]] int64_t offset,
                   [[maybe_unused]] int64_t size) {
#ifdef RWF_NOWAIT
  if (buffers_[buffer].kind != Buffer::file) return;
  constexpr int64_t kHintBytes = 128 << 10;  // The system cuts a longer hint to its read-ahead window.
  const int descriptor = open(buffer, false).descriptor;
  char byte;
  const iovec probe{&byte, 1};
  if (preadv2(descriptor, &probe, 1, offset + size / 2, RWF_NOWAIT) >= 0) return;
  for (int64_t at = 0; at < size; at += kHintBytes)
    posix_fadvise(descriptor, offset + at, std::min(kHintBytes, size - at), POSIX_FADV_WILLNEED);
#endif
}

void Files::write(int buffer, int64_t offset, int64_t size, const char* src, std::mutex& busy) {
  const Open& file = open(buffer, true);
  // The lock guards nothing: it only tells other threads that a write call would have to wait.
  const std::unique_lock writing(busy, std::try_to_lock);
  if (!writing && file.in_memory && write_mapped(file.descriptor, offset, size, src)) return;
  for (int64_t done = 0; done < size;) {
    const ssize_t count = pwrite(file.descriptor, src + done, size - done, offset + done);
    if (count == 0 || (count < 0 && errno != EINTR))
      throw FileError(count ? errno : EIO, buffers_[buffer].path);
    done += std::max<ssize_t>(count, 0);
  }
}

void Files::start_write_back([[maybe_unused]] int buffer, [[maybe_unused]] int64_t offset,
                             [[maybe_unused]] int64_t size) {
#ifdef __linux__
  // Only a hint: the final flush reports any failure.
  sync_file_range(open(buffer, true).descriptor, offset, size, SYNC_FILE_RANGE_WRITE);
#endif
}

}  // namespace fastconv::cpu
