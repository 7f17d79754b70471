#include "engine/assemble.h"

#include <utility>

#include "core/errors.h"

namespace fastconv {
namespace {

constexpr size_t kMostParts = std::size(QuantizedTile{}.bytes);

QuantizedTile size_of(const Tensor& tensor, int64_t count) {
  if (tensor.quantization) return quantized_size(*tensor.quantization, tensor.element, count, tensor.row);
  return {{count * width_of(tensor.element)}, 0};
}

// The tensor's target, or that of one of its quantized results, if the engine's kernels can write to it.
const Target* target_in_memory(const Job& job, const Tensor& tensor, size_t part, const Engine& engine) {
  if (tensor.targets.empty()) return nullptr;
  const Target& target = tensor.targets[part];
  const Buffer::Kind kind = job.buffers()[target.buffer].kind;
  if (kind == Buffer::file || kind == Buffer::foreign) return nullptr;
  require(kind == engine.memory(), "a target is in another device's memory");
  return &target;
}

int64_t address_of(const Job& job, const Target& target) {
  return job.buffers()[target.buffer].address + target.offset;
}

// Where a tensor would start if the part of it that is in the band were a part of the whole.
int64_t origin_in_band(const Job& job, const Span& span, int64_t band) {
  return band + *span.in_band - span.begin * width_of(job.tensors()[span.tensor].element);
}

std::vector<Part> fill_in_source_order(const Job& job, const Tile& tile, int64_t band, Engine& engine,
                                       Inputs& inputs) {
  const Span& span = *tile.span;
  const Tensor& tensor = job.tensors()[span.tensor];
  const int width = width_of(tensor.element);
  const int64_t origin = span.in_band ? origin_in_band(job, span, band) : address_of(job, tensor.targets[0]);
  // The first tile already touches every page.
  if (!span.in_band && tile.begin == 0 && engine.memory() == Buffer::host)
    cpu::populate_if_absent(origin, tensor.count * width);
  engine.open(0);
  Fetcher(job, engine, inputs).fill(tile, origin, true);
  if (span.in_band) return {};
  return {{0, (tile.end - tile.begin) * width, std::nullopt, nullptr}};
}

// Moves a part from `address`, where it is dense, into a target with other strides.
void scatter(const Job& job, const Target& target, const Part& part, int64_t address, Engine& engine) {
  clip(*target.layout, part.offset, part.offset + part.size, [&](const Copy& gathering) {
    Copy copy = reversed(gathering);
    copy.src += address - part.offset;
    copy.dst += address_of(job, target);
    engine.run(copy, true);
  });
}

}  // namespace

std::vector<Part> assemble(const Job& job, const Tile& tile, int64_t band, Engine& engine, Inputs& inputs) {
  const Span& span = *tile.span;
  if (span.in_source_order) return fill_in_source_order(job, tile, band, engine, inputs);
  const Tensor& tensor = job.tensors()[span.tensor];
  const int64_t width = width_of(tensor.element), count = tile.end - tile.begin;
  const QuantizedTile before = size_of(tensor, tile.begin), size = size_of(tensor, count);

  // The weights may need no fetching, because they are dense in the engine's memory already.
  const int64_t origin =
      span.in_band ? origin_in_band(job, span, band) : resident_address(job, tensor, engine.memory());
  const int64_t ready = origin ? origin + tile.begin * width : 0;
  const bool to_file =
      !tensor.targets.empty() && job.buffers()[tensor.targets[0].buffer].kind == Buffer::file;
  if (ready && to_file && !tensor.quantization && engine.memory() == Buffer::host) {
    engine.open(0);
    return {{before.bytes[0], size.bytes[0], std::nullopt, reinterpret_cast<const char*>(ready)}};
  }

  // A result is made in the engine's tile, in its dense target, or in scratch on its way to a strided one.
  std::vector<Part> parts;
  const Target* targets[kMostParts] = {};
  int64_t addresses[kMostParts] = {}, tile_bytes = 0;
  const int64_t weight_bytes = tensor.quantization && !ready ? aligned(count * width) : 0;
  int64_t scratch_bytes = weight_bytes + aligned(size.between);
  for (size_t p = 0; p < kMostParts && size.bytes[p]; ++p) {
    parts.push_back({before.bytes[p], size.bytes[p], std::nullopt, nullptr});
    targets[p] = target_in_memory(job, tensor, p, engine);
    if (!targets[p]) {
      parts[p].in_tile = std::exchange(tile_bytes, tile_bytes + aligned(size.bytes[p]));
    } else if (targets[p]->layout) {
      addresses[p] = std::exchange(scratch_bytes, scratch_bytes + aligned(size.bytes[p]));
    } else {
      addresses[p] = address_of(job, *targets[p]) + before.bytes[p];
      if (engine.memory() == Buffer::host) cpu::populate_if_absent(addresses[p], size.bytes[p]);
    }
  }
  const int64_t start = engine.open(tile_bytes),
                scratch = scratch_bytes ? engine.scratch(0, scratch_bytes) : 0;
  for (size_t p = 0; p < parts.size(); ++p) {
    if (!targets[p]) addresses[p] = start + *parts[p].in_tile;
    if (targets[p] && targets[p]->layout) addresses[p] += scratch;
  }

  if (tensor.quantization) {
    Fetcher fetcher(job, engine, inputs);
    if (!ready) fetcher.fill(tile, scratch - tile.begin * width, false);
    const auto steps = quantize_steps(*tensor.quantization, tensor.element, count, tensor.row,
                                      ready ? ready : scratch, addresses, scratch + weight_bytes);
    if (const auto& importance = tensor.quantization->importance) {
      for (const auto& [matrix, step] :
           steps_by_matrix(*importance, steps[0], tile.begin / tensor.row, scratch + weight_bytes)) {
        fetcher.fill_row(importance->sums, matrix, step.importance);
        engine.run(step, false);
      }
    } else {
      for (const Quantize& step : steps) engine.run(step, false);
    }
  } else if (span.in_band) {
    engine.run(Copy{ready, addresses[0], tensor.element, tensor.element, 1, {{count, width, width}}}, false);
  } else {
    const bool is_final = targets[0] && !targets[0]->layout;
    Fetcher(job, engine, inputs)
        .fill(tile, addresses[0] - tile.begin * width, is_final && inputs.window_bytes());
  }

  for (size_t p = 0; p < parts.size(); ++p) {
    if (targets[p] && targets[p]->layout) scatter(job, *targets[p], parts[p], addresses[p], engine);
  }
  return parts;
}

}  // namespace fastconv
