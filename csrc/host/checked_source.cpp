#include "host/checked_source.h"

#include <algorithm>

#include "host/crc32.h"

namespace fastconv {
namespace {

// A rank that takes columns leaves a gap in every row. Remembering them all would grow with the model.
constexpr size_t kMostStretches = 2048;

class CheckedReader final : public Reader {
 public:
  CheckedReader(std::unique_ptr<Reader> reader, Checksums& checksums)
      : reader_(std::move(reader)), checksums_(checksums) {}

  void read(const std::vector<Range>& ranges) override {
    reader_->read(ranges);
    for (const Range& range : ranges) checksums_.add(range.offset, range.size, range.dst);
  }

  void expect(int64_t offset, int64_t size) override { reader_->expect(offset, size); }

 private:
  std::unique_ptr<Reader> reader_;
  Checksums& checksums_;
};

class CheckedSource final : public Source {
 public:
  CheckedSource(std::shared_ptr<const Source> source, std::shared_ptr<Checksums> checksums)
      : Source(source->pace), source_(std::move(source)), checksums_(std::move(checksums)) {}

  std::unique_ptr<Reader> open() const override {
    return std::make_unique<CheckedReader>(source_->open(), *checksums_);
  }

 private:
  std::shared_ptr<const Source> source_;
  std::shared_ptr<Checksums> checksums_;
};

}  // namespace

Checksums::Checksums(const std::vector<Stated>& records, bool accelerated) : accelerated_(accelerated) {
  for (const auto& [offset, size, crc] : records) {
    if (size > 0) records_.emplace(offset + size, Record{offset, size, crc, 0, 0, {}});
  }
}

void Checksums::add(int64_t offset, int64_t size, const char* data) {
  for (auto next = records_.upper_bound(offset); next != records_.end(); ++next) {
    auto& [end, record] = *next;
    if (record.offset >= offset + size) break;
    for (const auto& [start, length] :
         claim(record, std::max(offset, record.offset), std::min(offset + size, end))) {
      const uint32_t own = cpu::crc32(data + (start - offset), length, accelerated_);
      const uint32_t contribution = cpu::crc32_contribution(own, end - start - length);
      const std::lock_guard lock(mutex_);
      record.found ^= contribution;
      record.summed += length;
    }
  }
}

std::vector<Checksums::Gap> Checksums::claim(Record& record, int64_t begin, int64_t end) {
  const std::lock_guard lock(mutex_);
  std::vector<Gap> fresh;
  if (record.is_abandoned) return fresh;
  auto& claimed = record.claimed;
  auto next = claimed.upper_bound(begin);
  if (next != claimed.begin() && std::prev(next)->second >= begin) --next;
  // The stretches that it touches become one with it.
  int64_t first = begin, at = begin;
  for (; next != claimed.end() && next->first <= end; next = claimed.erase(next)) {
    if (next->first > at) fresh.emplace_back(at, next->first - at);
    first = std::min(first, next->first);
    at = std::max(at, next->second);
  }
  if (at < end) fresh.emplace_back(at, end - at);
  claimed.emplace(first, std::max(at, end));
  if (claimed.size() > kMostStretches) {
    record.is_abandoned = true;
    claimed.clear();
  }
  return fresh;
}

std::vector<Checksums::Gap> Checksums::small_gaps() {
  const std::lock_guard lock(mutex_);
  std::vector<Gap> gaps;
  for (const auto& [end, record] : records_) {
    if (record.is_abandoned || record.size - record.summed > record.size / 16) continue;
    int64_t at = record.offset;
    for (const auto& [start, stop] : record.claimed) {
      if (start > at) gaps.emplace_back(at, start - at);
      at = stop;
    }
    if (at < end) gaps.emplace_back(at, end - at);
  }
  return gaps;
}

std::vector<int64_t> Checksums::failures() {
  const std::lock_guard lock(mutex_);
  std::vector<int64_t> offsets;
  for (const auto& [end, record] : records_) {
    if (record.summed == record.size && record.found != record.stated) offsets.push_back(record.offset);
  }
  return offsets;
}

std::shared_ptr<const Source> checked_source(std::shared_ptr<const Source> source,
                                             std::shared_ptr<Checksums> checksums) {
  return std::make_shared<CheckedSource>(std::move(source), std::move(checksums));
}

}  // namespace fastconv
