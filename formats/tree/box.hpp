#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "ckpt/value.hpp"

// Rectangular parts of a tensor, by their coordinates.
namespace ckpt::internal {

struct Box {
  Shape offset;
  Shape shape;

  bool operator==(const Box&) const = default;
};

// What the view covers of its whole tensor.
Box box_of(const TensorView& view);

// Nothing if they share no element.
std::optional<Box> intersection(const Box& first, const Box& second);

// The view of `part`, which lies within box_of(view).
TensorView part_of(const TensorView& view, const Box& part);

// In the row-major order of `within`: the numbers of the first element of `part`, and after its last.
std::pair<std::int64_t, std::int64_t> span_of(const Box& part, const Box& within);

// Covers the elements from `first` to `end`, in the row-major order of `within`, with a few boxes. Each is
// one unbroken run in that order, and they come in that order.
void for_each_box(const Box& within, std::int64_t first, std::int64_t end,
                  const std::function<void(const Box&)>& visit);

}  // namespace ckpt::internal
