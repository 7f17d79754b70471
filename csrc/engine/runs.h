// The source of a copy as equal runs of bytes, each fetched by one read.
#pragma once

#include <algorithm>

#include "core/copy.h"

namespace fastconv {

class Runs {
 public:
  // A run goes on through gaps of less than `gap` bytes.
  Runs(const Copy& copy, int64_t gap) : copy_(copy), bytes_(width_of(copy.from)) {
    int order[kMaxAxes];  // By source stride.
    for (int a = 0; a < copy.rank; ++a) {
      int place = a;
      for (; place > 0 && copy.axes[order[place - 1]].src > copy.axes[a].src; --place)
        order[place] = order[place - 1];
      order[place] = a;
    }
    for (int i = 0; i < copy.rank; ++i) {
      const Axis& axis = copy.axes[order[i]];
      if (rank_ == 0 && axis.src <= bytes_ + std::max<int64_t>(gap - 1, 0)) {
        bytes_ += (axis.count - 1) * axis.src;
      } else {
        axes_[rank_++] = order[i];
        count_ *= axis.count;
      }
    }
  }

  int64_t bytes() const { return bytes_; }
  int64_t count() const { return count_; }

  // Whether each run is one dense row, and so can be read straight into the destination.
  bool are_rows() const { return copy_.from == copy_.to && has_dense_rows(copy_) && rank_ == copy_.rank - 1; }

  // The room that the runs take side by side, and the copy that reads them there.
  int64_t packed_bytes() const { return pitch() * count_; }
  Copy packed(int64_t address) const {
    Copy copy = copy_;
    copy.src = address;
    int64_t stride = pitch();
    for (int i = 0; i < rank_; ++i) {
      copy.axes[axes_[i]].src = stride;
      stride *= copy.axes[axes_[i]].count;
    }
    return simplified(copy);
  }
  int64_t pitch() const { return (bytes_ + 15) / 16 * 16; }

  // Where a run starts in the copy's source and in its destination.
  Offsets start(int64_t run) const {
    Offsets offsets{copy_.src, copy_.dst};
    for (int i = 0; i < rank_; ++i) {
      const Axis& axis = copy_.axes[axes_[i]];
      offsets.src += run % axis.count * axis.src;
      offsets.dst += run % axis.count * axis.dst;
      run /= axis.count;
    }
    return offsets;
  }

 private:
  const Copy& copy_;
  int64_t bytes_, count_ = 1;
  int rank_ = 0;
  int axes_[kMaxAxes];  // The copy's axes that step from run to run, smallest stride first.
};

}  // namespace fastconv
