#include "engine/inputs.h"

#include <algorithm>
#include <utility>

#include "host/threads.h"

namespace fastconv {
namespace {

// A merge of ranks needs a little of many sources. One thread waits for this many of them at once.
constexpr size_t kSourcesAtOnce = 8;

// An open request holds the client's buffers, so a thread keeps only this many between its windows.
constexpr size_t kOpenRequests = 2;

bool starts_before(const Stretch& a, const Stretch& b) {
  return std::pair(a.buffer, a.begin) < std::pair(b.buffer, b.begin);
}

int64_t rounded_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

void Inputs::read_side_by_side(const std::vector<Batch>& batches) {
  if (batches.empty()) return;
  std::atomic<size_t> next{0};
  cpu::run_workers(int(batches.size()), [&](const cpu::Stop&) {
    const Batch& batch = batches[next++];
    batch.reader->read(batch.ranges);
  });
}

std::shared_ptr<Reader> Inputs::reader(int buffer) {
  return readers_.get(buffer, [&] { return buffers_[buffer].source->open(); });
}

std::vector<Stretch> Inputs::joined(std::vector<Stretch> stretches, int64_t spare) const {
  for (Stretch& stretch : stretches) {
    const int64_t alignment = pace(stretch.buffer).alignment;
    stretch.begin -= stretch.begin % alignment;
    stretch.end = std::min(rounded_up(stretch.end, alignment), buffers_[stretch.buffer].size);
    spare -= stretch.end - stretch.begin;
  }
  std::sort(stretches.begin(), stretches.end(), starts_before);
  std::vector<Stretch> result;
  for (const Stretch& stretch : stretches) {
    const bool same_buffer = !result.empty() && result.back().buffer == stretch.buffer;
    const int64_t gap = same_buffer ? stretch.begin - result.back().end : INT64_MAX;
    if (gap <= std::clamp<int64_t>(spare, 0, pace(stretch.buffer).gap)) {
      spare -= std::max<int64_t>(gap, 0);
      result.back().end = std::max(result.back().end, stretch.end);
    } else {
      result.push_back(stretch);
    }
  }
  return result;
}

void Inputs::expect(std::vector<Stretch> stretches) {
  for (const Stretch& stretch : joined(std::move(stretches), INT64_MAX))
    reader(stretch.buffer)->expect(stretch.begin, stretch.end - stretch.begin);
}

std::vector<Stretch> Inputs::fitted(std::vector<Stretch> stretches) const {
  std::vector<Stretch> result;
  int64_t used = 0;
  for (const Stretch& stretch : joined(std::move(stretches), budget_.window)) {
    const int64_t end = rounded_up(used, pace(stretch.buffer).alignment) + stretch.end - stretch.begin;
    if (end > budget_.window) continue;
    used = end;
    result.push_back(stretch);
  }
  return result;
}

void Inputs::link(std::vector<Stretch>& first, std::vector<Stretch>& next) const {
  std::vector<std::pair<Stretch*, Stretch*>> links;
  for (Stretch& later : next) {
    const auto after = std::lower_bound(first.begin(), first.end(), later, starts_before);
    if (after == first.begin()) continue;
    Stretch& earlier = *std::prev(after);
    const Pace& how = pace(later.buffer);
    const int64_t gap = later.begin - earlier.end;
    const bool is_taken = !links.empty() && links.back().first == &earlier;
    if (how.is_remote() && earlier.buffer == later.buffer && gap >= 0 && gap <= how.gap && !is_taken)
      links.emplace_back(&earlier, &later);
  }
  if (links.size() > kOpenRequests) return;
  for (const auto& [earlier, later] : links) {
    later->request_end = later->request_end.value_or(later->end);
    earlier->request_end = later->request_end;
  }
}

void Inputs::request(const std::vector<Stretch>& stretches) {
  cpu::Scratch& window = windows_[requests_++ % budget_.windows];
  std::vector<Batch> batches;
  int64_t used = 0;
  for (const Stretch& stretch : stretches) {
    const int64_t start = rounded_up(used, pace(stretch.buffer).alignment),
                  size = stretch.end - stretch.begin;
    used = start + size;
    if (batches.empty() || batches.back().buffer != stretch.buffer) {
      if (batches.size() == kSourcesAtOnce) read_side_by_side(std::exchange(batches, {}));
      batches.push_back({stretch.buffer, reader(stretch.buffer), {}});
    }
    char* data = stretch.place ? stretch.place : window.reserve(budget_.window) + start;
    batches.back().ranges.push_back({stretch.begin, size, data, stretch.request_end});
    requested_.push_back({stretch, data});
  }
  if (batches.empty() || !has_second_window()) return read_side_by_side(batches);
  try {
    reading_ = std::async(std::launch::async, read_side_by_side, std::move(batches));
  } catch (const std::system_error& error) {
    throw NoThread(error.what());
  }
}

void Inputs::receive() {
  if (reading_.valid()) reading_.get();
  held_ = std::exchange(requested_, {});
}

const char* Inputs::find(const Stretch& wanted) const {
  const Buffer& buffer = buffers_[wanted.buffer];
  if (buffer.kind == Buffer::host) return reinterpret_cast<const char*>(buffer.address + wanted.begin);
  const auto after =
      std::upper_bound(held_.begin(), held_.end(), wanted,
                       [](const Stretch& a, const Held& b) { return starts_before(a, b.stretch); });
  if (after == held_.begin()) return nullptr;
  const auto& [stretch, data] = *std::prev(after);
  const bool inside = stretch.buffer == wanted.buffer && wanted.end <= stretch.end;
  return inside ? data + (wanted.begin - stretch.begin) : nullptr;
}

void Inputs::read(int buffer, std::vector<Range> ranges) {
  size_t missing = 0;
  for (const Range& range : ranges) {
    if (const char* data = find({buffer, range.offset, range.offset + range.size})) {
      memcpy(range.dst, data, range.size);
    } else {
      ranges[missing++] = range;
    }
  }
  ranges.resize(missing);
  if (missing) reader(buffer)->read(ranges);
}

}  // namespace fastconv
