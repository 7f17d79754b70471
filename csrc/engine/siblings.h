// Finds tensors that take different columns of the same source rows, as ranks do of a row-parallel weight.
//
// Alone, each would need a small read for every row, or would read through the columns of all the others.
// So one thread makes the same tile of each, from one read of whole rows.
#pragma once

#include "engine/job.h"

namespace fastconv {

struct Siblings {
  std::vector<size_t> tensors;  // They have the same shape.
  int64_t spread;               // Bytes of whole rows, for each byte that one of them takes.
};

std::vector<Siblings> siblings_in(const Job& job);

}  // namespace fastconv
