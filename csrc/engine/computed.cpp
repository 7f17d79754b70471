// Computed sources. A copy out of one is cut until the box that it touches fits a chunk, and that box is then
// computed from boxes of its inputs. Nothing the size of a tensor or of an adapter is ever held.
//
// Bytes move as seldom as they can. A step reads its inputs where they lie or are staged, and writes a dense
// result into place. Only what must be cast, rearranged or computed first passes through scratch.
#include <algorithm>
#include <utility>

#include "engine/boxes.h"
#include "engine/fetch.h"
#include "engine/runs.h"

namespace fastconv {
namespace {

// Boxes are not cut lower than this while they are wider. A transposed box's rows are the length of its
// writes.
constexpr int64_t kFewRows = 32, kFewTransposedRows = 128;

// A box is cut after a multiple of this many rows where it can be, so that no cell or cache line is divided.
constexpr int64_t kRoundRows = 32;

// The axis with the largest source stride among those that move along rows (or columns), or -1.
int outermost(const Copy& copy, bool along_rows) {
  int found = -1;
  for (int a = 0; a < copy.rank; ++a) {
    const Axis& axis = copy.axes[a];
    if (axis.count == 1 || axis.src == 0 || (axis.src >= kMatrixPitch) != along_rows) continue;
    if (found < 0 || axis.src > copy.axes[found].src) found = a;
  }
  return found;
}

bool is_transposed(const Copy& copy) { return copy.axes[copy.rank - 1].src >= kMatrixPitch; }

// The same copy out of a dense box at address 0.
Copy out_of_box(Copy copy, const Box& box) {
  const int64_t width = width_of(copy.from), pitch = box.columns * width;
  copy.src = in_box(copy.src - box.row * kMatrixPitch - box.column * width, pitch);
  for (int a = 0; a < copy.rank; ++a) copy.axes[a].src = in_box(copy.axes[a].src, pitch);
  return simplified(copy);
}

// The box of an input, and how its step gets at it.
struct Operand {
  enum Way { absent, resident, kept, staged, in_scratch } way = absent;
  const Matrix* matrix = nullptr;
  Box box = {};
  std::vector<Read> reads = {};

  int64_t bytes() const { return bytes_of(*matrix, box); }
};

// Makes copies out of one matrix, with the engine's scratch at one depth.
class Computer {
 public:
  // Runs a copy out of any buffer, with deeper scratch.
  using Fetch = std::function<void(int buffer, const Copy&)>;

  // Without `inputs`, every read goes through `fetch`.
  Computer(const Job& job, const Matrix& matrix, Engine& engine, Inputs* inputs, size_t depth, Fetch fetch)
      : job_(job),
        matrix_(matrix),
        engine_(engine),
        inputs_(inputs),
        depth_(depth),
        fetch_(std::move(fetch)) {}

  void run(const Copy& copy, bool bypass_cache) {
    const Box box = widened(matrix_, box_of(copy, copy.src, &Axis::src, width_of(matrix_.element)));
    Copy onward = out_of_box(copy, box);
    const bool in_place = is_plain(onward) && onward.dst % width_of(onward.to) == 0 &&
                          onward.axes[0].count == box.rows * box.columns;
    if (const std::optional<Cut> cut = cut_of(copy, box, in_place)) {
      run(sliced(copy, cut->axis, 0, cut->first), bypass_cache);
      return run(sliced(copy, cut->axis, cut->first, copy.axes[cut->axis].count - cut->first), bypass_cache);
    }
    if (in_place) return void(compute(box, copy.dst));
    onward.src += compute(box, std::nullopt);
    engine_.run(onward, bypass_cache);
  }

 private:
  struct Cut {
    int axis;
    int64_t first;  // The steps before it.
  };

  const Matrix& source_of(int input) const { return job_.matrix(matrix_.inputs[input]); }
  const Buffer& buffer_of(const Read& read) const { return job_.buffers()[read.buffer]; }

  // All rows of a merge need the same `a`, so the engine keeps it from box to box.
  bool is_kept(int input, const Box& part) const {
    if (!inputs_ || matrix_.kind != Matrix::merged || input != Matrix::kA) return false;
    const Matrix& source = source_of(input);
    const auto is_computed = [&](const Read& read) { return buffer_of(read).kind == Buffer::computed; };
    return bytes_of(source, part) <= engine_.sizes().chunk &&
           std::none_of(source.reads.begin(), source.reads.end(), is_computed);
  }

  // The most that the inputs of a box take, staged and in scratch together.
  int64_t input_bytes(const Box& box) const {
    int64_t bytes = 0;
    for (int input = 0; input < Matrix::kInputs; ++input) {
      if (matrix_.inputs[input] == Matrix::kNone) continue;
      const Box part = input_box(job_, matrix_, input, box);
      if (!is_kept(input, part)) bytes += bytes_of(source_of(input), part);
    }
    return bytes;
  }

  int64_t needed_bytes(const Box& box, bool in_place) const {
    return input_bytes(box) + (in_place ? 0 : bytes_of(matrix_, box));
  }

  // Whole rows read best. But an input that serves every row is read again after each cut between them.
  bool cuts_better_by_columns(const Copy& copy, const Box& box, bool in_place) const {
    if (box.columns <= box.rows) return false;
    if (!in_place && box.rows <= (is_transposed(copy) ? kFewTransposedRows : kFewRows)) return true;
    const Box upper_half = widened(matrix_, {box.row, box.rows / 2 + 1, box.column, box.columns});
    return needed_bytes(upper_half, in_place) > needed_bytes(box, in_place) / 4 * 3;
  }

  std::optional<Cut> cut_of(const Copy& copy, const Box& box, bool in_place) {
    const int rows = outermost(copy, true), columns = outermost(copy, false);
    if (needed_bytes(box, in_place) > engine_.sizes().chunk) {
      const bool by_columns = rows < 0 || (columns >= 0 && cuts_better_by_columns(copy, box, in_place));
      const int axis = by_columns ? columns : rows;
      if (axis < 0) return std::nullopt;
      const int64_t count = copy.axes[axis].count;
      return Cut{axis, count > 2 * kRoundRows ? count / (2 * kRoundRows) * kRoundRows : count / 2};
    }
    // A GPU's driver is called as often for a slot that is half empty, so the first rows fill it up.
    const int64_t bytes = input_bytes(box), room = engine_.room_to_stage();
    if (bytes <= room || rows < 0 || is_transposed(copy)) return std::nullopt;
    const int64_t fitting = copy.axes[rows].count * room / bytes;
    if (fitting == 0) return std::nullopt;
    int64_t unit = kRoundRows;
    while (unit > fitting) unit /= 2;
    return Cut{rows, fitting / unit * unit};
  }

  // Where kernels can address these reads as the dense box that they make, or 0.
  int64_t resident_address(const std::vector<Read>& reads) const {
    if (reads.size() != 1 || !is_plain(reads[0].copy)) return 0;
    const Buffer& buffer = buffer_of(reads[0]);
    const Copy& copy = reads[0].copy;
    const bool on_host = engine_.memory() == Buffer::host;
    int64_t address = 0;
    if (buffer.kind == engine_.memory()) address = buffer.address + copy.src;
    if (buffer.kind == Buffer::stored && on_host)
      address =
          reinterpret_cast<int64_t>(inputs_->find({reads[0].buffer, copy.src, copy.src + src_span(copy)}));
    return address % (on_host ? 4 : 16) == 0 ? address : 0;
  }

  // Whether the host can read it straight to its place in a dense box.
  bool can_stage(const Read& read) const {
    const Buffer& buffer = buffer_of(read);
    if (buffer.kind == Buffer::stored) return Runs(read.copy, buffer.source->pace.gap).are_rows();
    return buffer.kind == Buffer::host && Runs(read.copy, 0).are_rows();
  }

  // `room` is how much may still be staged for the step.
  Operand operand_of(int input, const Box& box, int64_t room) const {
    if (matrix_.inputs[input] == Matrix::kNone) return {};
    Operand operand{Operand::in_scratch, &source_of(input), input_box(job_, matrix_, input, box)};
    operand.reads = reads_of(*operand.matrix, operand.box);
    if (!inputs_) return operand;
    const auto stages = [&](const Read& read) { return can_stage(read); };
    if (resident_address(operand.reads)) {
      operand.way = Operand::resident;
    } else if (is_kept(input, operand.box)) {
      operand.way = Operand::kept;
    } else if (operand.bytes() <= room && std::all_of(operand.reads.begin(), operand.reads.end(), stages)) {
      operand.way = Operand::staged;
    }
    return operand;
  }

  void gather(const std::vector<Read>& reads, int64_t address) {
    for (Read read : reads) {
      read.copy.dst += address;
      fetch_(read.buffer, read.copy);
    }
  }

  void read_into(const std::vector<Read>& reads, char* host) {
    for (const Read& read : reads) {
      const Runs runs(read.copy, 0);
      std::vector<Range> ranges;
      for (int64_t run = 0; run < runs.count(); ++run) {
        const Offsets start = runs.start(run);
        ranges.push_back({start.src, runs.bytes(), host + start.dst});
      }
      inputs_->read(read.buffer, std::move(ranges));
    }
  }

  // Makes a box, dense, at `place` or else in scratch. Returns its address.
  int64_t compute(const Box& box, std::optional<int64_t> place) {
    std::array<Operand, Matrix::kInputs> operands;
    int64_t scratch_bytes = place ? 0 : bytes_of(matrix_, box), staged_bytes = 0;
    for (int input = 0; input < Matrix::kInputs; ++input) {
      const Operand& operand = operands[input] = operand_of(input, box, engine_.sizes().chunk - staged_bytes);
      if (operand.way == Operand::in_scratch) scratch_bytes += operand.bytes();
      if (operand.way == Operand::staged) staged_bytes += operand.bytes();
    }
    int64_t free = scratch_bytes ? engine_.scratch(depth_, scratch_bytes) : 0;
    const int64_t address = place ? *place : std::exchange(free, free + bytes_of(matrix_, box));
    if (matrix_.kind == Matrix::gathered) {
      gather(reads_of(matrix_, box), address);
      return address;
    }

    // In this order: computing an input may displace what is kept, and any step uses up what is staged.
    InputAddresses addresses{};
    const auto place_all = [&](Operand::Way way, const auto& address_of) {
      for (int input = 0; input < Matrix::kInputs; ++input) {
        if (operands[input].way == way) addresses[input] = address_of(operands[input]);
      }
    };
    place_all(Operand::resident, [&](const Operand& operand) { return resident_address(operand.reads); });
    place_all(Operand::in_scratch, [&](const Operand& operand) {
      gather(operand.reads, free);
      return std::exchange(free, free + operand.bytes());
    });
    place_all(Operand::kept, [&](const Operand& operand) {
      return engine_.keep(*operand.matrix, operand.box, [&](int64_t room) { gather(operand.reads, room); });
    });
    Staged staged = staged_bytes ? engine_.stage(staged_bytes) : Staged{};
    place_all(Operand::staged, [&](const Operand& operand) {
      read_into(operand.reads, staged.host);
      staged.host += operand.bytes();
      return std::exchange(staged.address, staged.address + operand.bytes());
    });
    engine_.run(step_for(job_, matrix_, box, addresses, address), false);
    return address;
  }

  const Job& job_;
  const Matrix& matrix_;
  Engine& engine_;
  Inputs* inputs_;
  size_t depth_;
  Fetch fetch_;
};

}  // namespace

void Fetcher::fetch_computed(int buffer, Copy copy, size_t depth, bool bypass_cache) {
  const Matrix& matrix = job_.matrix(buffer);
  if (matrix.transposed != Matrix::kNone && is_transposed(copy)) {
    const Copy straight = in_transposed(copy, &Copy::src, &Axis::src, width_of(matrix.element));
    return fetch_computed(matrix.transposed, straight, depth, bypass_cache);
  }
  const auto fetch_deeper = [this, depth](int source, const Copy& part) {
    fetch(source, part, depth + 1, false);
  };
  Inputs* inputs = rehearsal_ ? nullptr : &inputs_;
  Computer(job_, matrix, engine_, inputs, depth, fetch_deeper).run(copy, bypass_cache);
}

}  // namespace fastconv
