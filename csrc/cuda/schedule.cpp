#include "cuda/schedule.h"

#include <algorithm>
#include <utility>

namespace fastconv::cuda {
namespace {

// Copies have the first wave to themselves. So a step that needs none shares a launch with one that does.
constexpr size_t kFirstComputingWave = 1;

}  // namespace

void Transfer::start(cudaStream_t stream) const {
  check(cudaMemcpyAsync(dst, src, bytes, kind, stream),
        kind == cudaMemcpyHostToDevice ? "uploading" : "downloading");
}

int64_t Schedule::take_scratch(size_t depth, int64_t address, int64_t size, int64_t bytes) {
  Ring& ring = rings_[depth];
  if (ring.idle == 0 || ring.next + bytes > address + size) {
    ring.begin = ring.next = address;
    ring.writable = ring.idle;
    ring.readable.clear();
  }
  ring.readable[ring.next] = 0;
  return std::exchange(ring.next, std::min(ring.next + aligned(bytes), address + size));
}

Schedule::Ring* Schedule::ring_at(int64_t address) {
  for (auto& [depth, ring] : rings_) {
    if (ring.begin <= address && address < ring.next) return &ring;
  }
  return nullptr;
}

Schedule::Wave& Schedule::place(Addresses reads, Addresses writes, size_t earliest) {
  size_t wave = earliest;
  for (const int64_t address : reads) {
    if (Ring* ring = ring_at(address)) wave = std::max(wave, ring->readable_at(address));
  }
  for (const int64_t address : writes) {
    if (Ring* ring = ring_at(address)) wave = std::max(wave, ring->writable);
  }
  for (const int64_t address : reads) {
    if (Ring* ring = ring_at(address)) ring->idle = std::max(ring->idle, wave + 1);
  }
  for (const int64_t address : writes) {
    Ring* ring = ring_at(address);
    if (!ring) continue;
    ring->idle = std::max(ring->idle, wave + 1);
    ring->readable_at(address) = std::max(ring->readable_at(address), wave + 1);
  }
  waves_.resize(std::max(waves_.size(), wave + 1));
  return waves_[wave];
}

void Schedule::add(const Transfer& upload) {
  place({}, {reinterpret_cast<int64_t>(upload.dst)}, 0).uploads.push_back(upload);
}

void Schedule::add(const Step& step, uint32_t* faults) {
  if (const auto* copy = std::get_if<Copy>(&step)) {
    place({copy->src}, {copy->dst}, 0).copies[faults].push_back(*copy);
  } else if (const auto* quantize = std::get_if<Quantize>(&step)) {
    place({quantize->src, quantize->importance}, {quantize->values, quantize->scales}, 0)
        .quantizes.push_back({*quantize, faults});
  } else if (const auto* merge = std::get_if<Merge>(&step)) {
    place({merge->base, merge->b, merge->a}, {merge->dst}, kFirstComputingWave)
        .merges.push_back({*merge, faults});
  } else {
    const Dequantize& dequantize = std::get<Dequantize>(step);
    place({dequantize.codes, dequantize.scales, dequantize.zeros, dequantize.groups, dequantize.table},
          {dequantize.dst}, kFirstComputingWave)
        .dequantizes.push_back({dequantize, faults});
  }
}

void Schedule::start(cudaStream_t stream) {
  for (const Wave& wave : std::exchange(waves_, {})) {
    for (const Transfer& upload : wave.uploads) upload.start(stream);
    for (const auto& [faults, copies] : wave.copies) launch(copies, faults, stream);
    for (const auto& [step, faults] : wave.quantizes) launch(step, faults, stream);
    launch(wave.dequantizes, stream);
    launch(wave.merges, stream);
  }
  for (auto& [depth, ring] : rings_) {
    ring.writable = ring.idle = 0;
    for (auto& [address, wave] : ring.readable) wave = 0;
  }
}

}  // namespace fastconv::cuda
