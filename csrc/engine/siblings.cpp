#include "engine/siblings.h"

#include <algorithm>
#include <tuple>

#include "engine/runs.h"

namespace fastconv {
namespace {

// A tensor is judged by its first copy. In a stack of experts the others are alike.
const Copy& first_copy(const Job& job, size_t tensor) { return job.tensors()[tensor].reads[0].copy; }

int64_t spread_of(const Copy& copy) {
  const int64_t bytes = element_count(copy) * width_of(copy.from);
  return (src_span(copy) + bytes / 2) / bytes;
}

bool takes_some_columns(const Job& job, const Tensor& tensor) {
  if (tensor.count == 0 || tensor.reads.empty() || tensor.quantization) return false;
  const auto& [buffer, copy] = tensor.reads[0];
  const bool reads_rows = copy.rank > 1 && copy.axes[copy.rank - 1].src == width_of(copy.from);
  return job.buffers()[buffer].kind == Buffer::stored && reads_rows && element_count(copy) > 0 &&
         spread_of(copy) > 1;
}

// What siblings have in common.
auto kind_of(const Tensor& tensor) {
  return std::tuple(tensor.reads[0].buffer, tensor.element, tensor.count, tensor.row);
}

// Sharing a read costs one more copy, from cache.
bool is_worth_sharing(const Job& job, const std::vector<size_t>& tensors) {
  const auto& [buffer, copy] = job.tensors()[tensors[0]].reads[0];
  const int64_t gap = job.buffers()[buffer].source->pace.gap;
  const Runs runs(copy, gap);
  const double each_alone = double(runs.count()) * double(runs.bytes() + gap);
  return tensors.size() > 1 && double(tensors.size()) * each_alone > 1.5 * double(src_span(copy));
}

}  // namespace

std::vector<Siblings> siblings_in(const Job& job) {
  std::vector<size_t> candidates;
  for (size_t tensor = 0; tensor < job.tensors().size(); ++tensor) {
    if (takes_some_columns(job, job.tensors()[tensor])) candidates.push_back(tensor);
  }
  const auto place = [&](size_t tensor) {
    return std::tuple(kind_of(job.tensors()[tensor]), first_copy(job, tensor).src, tensor);
  };
  std::sort(candidates.begin(), candidates.end(), [&](size_t a, size_t b) { return place(a) < place(b); });

  std::vector<Siblings> found;
  for (auto first = candidates.begin(); first != candidates.end();) {
    const Copy& copy = first_copy(job, *first);
    const auto starts_in_same_row = [&](size_t other) {
      return kind_of(job.tensors()[other]) == kind_of(job.tensors()[*first]) &&
             first_copy(job, other).src < copy.src + copy.axes[copy.rank - 2].src;
    };
    const auto end = std::find_if_not(std::next(first), candidates.end(), starts_in_same_row);
    const std::vector<size_t> tensors(first, end);
    if (is_worth_sharing(job, tensors)) found.push_back({tensors, spread_of(copy)});
    first = end;
  }
  return found;
}

}  // namespace fastconv
