#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "ckpt/value.hpp"

// Arithmetic on shapes and strides. Strides count elements, and are never negative.
namespace ckpt::internal {

inline constexpr std::size_t max_dimensions = 64;

// Returns a tensor's size in bytes, or nullopt if the shape has a negative length, too many dimensions, or
// more bytes than any disk holds.
std::optional<std::uint64_t> checked_byte_size(DType dtype, const Shape& shape);

// These two do not check for overflow, so the shape must have passed checked_byte_size().
std::uint64_t element_count(const Shape& shape);
inline std::uint64_t byte_size(DType dtype, const Shape& shape) {
  return element_count(shape) * size_of(dtype);
}

Shape strides_of(const TensorView& view);
bool is_row_major(const TensorView& view);

// How a tensor's elements lie in memory, whatever the order of its dimensions.
struct Spacing {
  std::int64_t row = 1;          // The number of elements that follow each other without a gap.
  std::int64_t largest_gap = 0;  // in elements
};
Spacing spacing_of(const Shape& shape, const Shape& strides);

// Whether the elements fill a range of memory exactly.
inline bool is_dense(const Shape& shape, const Shape& strides) {
  return static_cast<std::uint64_t>(spacing_of(shape, strides).row) == element_count(shape);
}

// Returns the dimension with the largest stride, among those that are longer than 1.
std::size_t widest_dimension(const Shape& shape, const Shape& strides);

// A box of elements and its two locations: in a strided tensor (the "source") and in a packed buffer.
struct Block {
  Shape shape;
  Shape source_strides;
  Shape packed_strides;
  std::int64_t source_offset = 0;
  std::int64_t packed_offset = 0;

  // Returns the number of source elements from the block's first to its last, including the gaps.
  std::int64_t source_span() const;
};

// Covers `count` elements of `view`, starting at position `first` in row-major order, with a few blocks.
void for_each_block(const TensorView& view, std::int64_t first, std::int64_t count,
                    const std::function<void(const Block&)>& visit);

// Halves a block along its widest dimension, until no part is too wide. `is_too_wide` must be false for a
// single element.
void split_block(const Block& block, const std::function<bool(const Block&)>& is_too_wide,
                 const std::function<void(const Block&)>& visit);

// gather() copies a block from the source to the packed buffer, and scatter() copies it back. Both pointers
// must address the block's first element.
void gather(const Block& block, std::size_t element_size, const std::byte* source, std::byte* packed);
void scatter(const Block& block, std::size_t element_size, std::byte* source, const std::byte* packed);

}  // namespace ckpt::internal
