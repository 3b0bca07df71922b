#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>

#include "ckpt/value.hpp"
#include "formats/tree/layout.hpp"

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

// Throws ErrorCode::damaged unless the pieces, which lie within `whole` and have an `offset` and a `shape`,
// fill it without overlap. They are sorted by their offset in the first dimension, and each is compared only
// with those that start within it. A tensor that a thousand ranks split by rows therefore takes a single
// pass.
template <typename Piece>
void check_pieces_fill(const std::vector<Piece>& all, const Shape& whole) {
  const auto overlap = [](const Piece& a, const Piece& b) {
    for (std::size_t d = 0; d < a.shape.size(); ++d) {
      if (a.offset[d] + a.shape[d] <= b.offset[d] || b.offset[d] + b.shape[d] <= a.offset[d]) return false;
    }
    return true;
  };
  std::vector<const Piece*> pieces;
  pieces.reserve(all.size());
  for (const Piece& piece : all) pieces.push_back(&piece);
  std::ranges::sort(pieces, {}, &Piece::offset);
  std::uint64_t covered = 0;
  for (std::size_t first = 0; first < pieces.size(); ++first) {
    const Piece& piece = *pieces[first];
    for (std::size_t next = first + 1; next < pieces.size(); ++next) {
      if (!piece.shape.empty() && pieces[next]->offset[0] >= piece.offset[0] + piece.shape[0]) break;
      if (overlap(piece, *pieces[next])) throw Error(ErrorCode::damaged, "two pieces of a tensor overlap");
    }
    covered += element_count(piece.shape);
  }
  if (covered != element_count(whole)) throw Error(ErrorCode::damaged, "the pieces of a tensor leave a gap");
}

}  // namespace ckpt::internal
