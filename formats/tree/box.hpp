#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "ckpt/value.hpp"

// A box is a rectangular part of a tensor, given by the coordinates of its first element and by its shape.
namespace ckpt::internal {

struct Box {
  Shape offset;
  Shape shape;

  bool operator==(const Box&) const = default;
};

// Returns the part of the whole tensor that `view` covers. That is all of it, unless the view is a shard.
Box box_of(const TensorView& view);

// Returns nullopt if the boxes have no element in common.
std::optional<Box> intersection(const Box& first, const Box& second);

// Returns a view of `part`, which must lie within box_of(view).
TensorView part_of(const TensorView& view, const Box& part);

// Returns the position of the first element of `part` and the position after its last, both counted in the
// row-major order of `within`.
std::pair<std::int64_t, std::int64_t> span_of(const Box& part, const Box& within);

// Covers the elements from `first` up to `end`, counted in the row-major order of `within`, with a few boxes.
// Each box is contiguous in that order, and they are visited in that order.
void for_each_box(const Box& within, std::int64_t first, std::int64_t end,
                  const std::function<void(const Box&)>& visit);

}  // namespace ckpt::internal
