#include "formats/tree/box.hpp"

#include <algorithm>

#include "formats/tree/layout.hpp"

namespace ckpt::internal {
namespace {

void cover_from(std::size_t dimension, const Box& box, std::int64_t first, std::int64_t end,
                const std::function<void(const Box&)>& visit) {
  const auto slice = static_cast<std::int64_t>(element_count(box.shape)) / box.shape[dimension];
  while (first < end) {
    const std::int64_t start = first / slice * slice;
    const std::int64_t whole_slices = first == start ? (end - first) / slice : 0;
    Box part = box;
    part.offset[dimension] += first / slice;
    part.shape[dimension] = std::max<std::int64_t>(whole_slices, 1);
    const std::int64_t stop = std::min(end, start + part.shape[dimension] * slice);
    if (whole_slices > 0) {
      visit(part);
    } else {
      cover_from(dimension + 1, part, first - start, stop - start, visit);
    }
    first = stop;
  }
}

}  // namespace

Box box_of(const TensorView& view) {
  return {view.shard ? view.shard->offset : Shape(view.shape.size(), 0), view.shape};
}

std::optional<Box> intersection(const Box& first, const Box& second) {
  Box common = first;
  for (std::size_t d = 0; d < first.shape.size(); ++d) {
    common.offset[d] = std::max(first.offset[d], second.offset[d]);
    common.shape[d] =
        std::min(first.offset[d] + first.shape[d], second.offset[d] + second.shape[d]) - common.offset[d];
    if (common.shape[d] <= 0) return std::nullopt;
  }
  return common;
}

TensorView part_of(const TensorView& view, const Box& part) {
  TensorView result{view.data, view.dtype, part.shape, strides_of(view), view.device, view.owner};
  std::int64_t first = 0;
  for (std::size_t d = 0; d < part.offset.size(); ++d)
    first += (part.offset[d] - (view.shard ? view.shard->offset[d] : 0)) * result.strides[d];
  if (view.data)
    result.data = static_cast<std::byte*>(view.data) + static_cast<std::size_t>(first) * size_of(view.dtype);
  return result;
}

std::pair<std::int64_t, std::int64_t> span_of(const Box& part, const Box& within) {
  std::int64_t first = 0;
  std::int64_t last = 0;
  for (std::size_t d = 0; d < part.shape.size(); ++d) {
    first = first * within.shape[d] + part.offset[d] - within.offset[d];
    last = last * within.shape[d] + part.offset[d] - within.offset[d] + part.shape[d] - 1;
  }
  return {first, last + 1};
}

void for_each_box(const Box& within, std::int64_t first, std::int64_t end,
                  const std::function<void(const Box&)>& visit) {
  if (first >= end) return;
  if (within.shape.empty()) {
    visit(within);
  } else {
    cover_from(0, within, first, end, visit);
  }
}

}  // namespace ckpt::internal
