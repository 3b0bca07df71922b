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

// Splits a block until the source span of each part is at most `max_span` elements.
void split_block(const Block& block, std::int64_t max_span, const std::function<void(const Block&)>& visit);

// gather() copies a block from the source to the packed buffer, and scatter() copies it back. Both pointers
// must address the block's first element.
void gather(const Block& block, std::size_t element_size, const std::byte* source, std::byte* packed);
void scatter(const Block& block, std::size_t element_size, std::byte* source, const std::byte* packed);

}  // namespace ckpt::internal
