#include "host/output_file.h"

#include <sys/mman.h>

#include <cstring>

#include "host/memory.h"

#ifdef __linux__
#include <linux/magic.h>
#include <sys/vfs.h>
#endif

namespace fastconv::cpu {
namespace {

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

OutputFile::OutputFile(const std::string& path, int64_t size, Shared& shared)
    : path_(path), descriptor_(path, O_RDWR), shared_(shared) {
  std::call_once(shared.opened, [&] {
    if (is_tmpfs(descriptor_)) shared.on_tmpfs.emplace(descriptor_, size);
  });
}

void OutputFile::write(int64_t offset, int64_t size, const char* src) {
  const bool in_small_pages = shared_.on_tmpfs && !shared_.on_tmpfs->prepare(offset, size);
  const std::unique_lock writing(shared_.writing, std::try_to_lock);
  if (!writing && shared_.on_tmpfs && shared_.on_tmpfs->write(offset, size, src)) return;
  if (!writing && in_small_pages && write_mapped(descriptor_, offset, size, src)) return;
  for (int64_t done = 0; done < size;) {
    const ssize_t count = pwrite(descriptor_, src + done, size - done, offset + done);
    if (count == 0 || (count < 0 && errno != EINTR)) throw FileError(count ? errno : EIO, path_);
    done += std::max<ssize_t>(count, 0);
  }
}

void OutputFile::start_write_back([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t size) {
#ifdef __linux__
  // Only a hint: the final flush reports any failure.
  sync_file_range(descriptor_, offset, size, SYNC_FILE_RANGE_WRITE);
#endif
}

void OutputFile::close() {
  if (!descriptor_.close()) throw FileError(errno, path_);
}

}  // namespace fastconv::cpu
