#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "ckpt/value.hpp"

// Arithmetic on shapes and strides. Strides count elements, and are never negative.
namespace ckpt::internal {

inline constexpr std::size_t max_dimensions = 64;

// Nothing if the shape has a negative size, too many dimensions, or more bytes than any disk holds.
std::optional<std::uint64_t> checked_byte_size(DType dtype, const Shape& shape);

// For shapes that passed the check above.
std::uint64_t element_count(const Shape& shape);
inline std::uint64_t byte_size(DType dtype, const Shape& shape) {
  return element_count(shape) * size_of(dtype);
}

Shape strides_of(const TensorView& view);
bool is_row_major(const TensorView& view);

// A box of elements, placed once in a strided tensor ("source") and once in a packed buffer.
struct Block {
  Shape shape;
  Shape source_strides;
  Shape packed_strides;
  std::int64_t source_offset = 0;
  std::int64_t packed_offset = 0;

  // Elements from the first to the last one in the source, gaps included.
  std::int64_t source_span() const;
};

// Covers `count` elements of `view`, from number `first` in row-major order, with a few boxes.
void for_each_block(const TensorView& view, std::int64_t first, std::int64_t count,
                    const std::function<void(const Block&)>& visit);

// Cuts a box until the source span of each part is at most `max_span` elements.
void split_block(const Block& block, std::int64_t max_span, const std::function<void(const Block&)>& visit);

// The pointers address the box's first element on each side.
void gather(const Block& block, std::size_t element_size, const std::byte* source, std::byte* packed);
void scatter(const Block& block, std::size_t element_size, std::byte* source, const std::byte* packed);

}  // namespace ckpt::internal
