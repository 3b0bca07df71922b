#include "formats/tree/layout.hpp"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

namespace ckpt::internal {
namespace {

constexpr std::uint64_t max_tensor_bytes = std::uint64_t{1} << 50;

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t dimension = shape.size(); dimension-- > 0;) {
    strides[dimension] = stride;
    stride *= std::max<std::int64_t>(shape[dimension], 1);
  }
  return strides;
}

Block narrowed(Block block, std::size_t dimension, std::int64_t start, std::int64_t length) {
  block.shape[dimension] = length;
  block.source_offset += start * block.source_strides[dimension];
  block.packed_offset += start * block.packed_strides[dimension];
  return block;
}

// Covers a range of elements with blocks. Along `dimension`, the range consists of up to three parts: a
// partial slice, a run of whole slices, and another partial slice.
void cover(const Block& block, std::size_t dimension, std::int64_t first, std::int64_t end,
           const std::function<void(const Block&)>& visit) {
  const std::int64_t slice = block.packed_strides[dimension];
  while (first < end) {
    const std::int64_t position = first / slice;
    const std::int64_t start = position * slice;
    if (first == start && end - first >= slice) {
      const std::int64_t whole = (end - first) / slice;
      visit(narrowed(block, dimension, position, whole));
      first += whole * slice;
    } else {
      const std::int64_t stop = std::min(end, start + slice);
      cover(narrowed(block, dimension, position, 1), dimension + 1, first - start, stop - start, visit);
      first = stop;
    }
  }
}

template <std::int64_t Size>
void copy_elements(const Shape& shape, std::size_t dimension, const std::byte* from,
                   const Shape& from_strides, std::byte* to, const Shape& to_strides) {
  const std::int64_t length = shape[dimension];
  const std::int64_t from_step = from_strides[dimension] * Size;
  const std::int64_t to_step = to_strides[dimension] * Size;
  if (dimension + 1 < shape.size()) {
    for (std::int64_t i = 0; i < length; ++i) {
      copy_elements<Size>(shape, dimension + 1, from + i * from_step, from_strides, to + i * to_step,
                          to_strides);
    }
  } else if (from_step == Size && to_step == Size) {
    std::memcpy(to, from, static_cast<std::size_t>(length * Size));
  } else {
    for (std::int64_t i = 0; i < length; ++i) std::memcpy(to + i * to_step, from + i * from_step, Size);
  }
}

auto copier_for(std::size_t element_size) {
  switch (element_size) {
    case 1:
      return &copy_elements<1>;
    case 2:
      return &copy_elements<2>;
    case 4:
      return &copy_elements<4>;
    case 8:
      return &copy_elements<8>;
    default:
      return &copy_elements<16>;
  }
}

}  // namespace

std::optional<std::uint64_t> checked_byte_size(DType dtype, const Shape& shape) {
  if (shape.size() > max_dimensions) return std::nullopt;
  // Zeros are left out of the product, so that the strides of an empty tensor can't overflow either.
  std::uint64_t bytes = size_of(dtype);
  for (const std::int64_t length : shape) {
    if (length < 0 || static_cast<std::uint64_t>(length) > max_tensor_bytes / bytes) return std::nullopt;
    bytes *= std::max<std::uint64_t>(static_cast<std::uint64_t>(length), 1);
  }
  return byte_size(dtype, shape);
}

std::uint64_t element_count(const Shape& shape) {
  std::uint64_t count = 1;
  for (const std::int64_t length : shape) count *= static_cast<std::uint64_t>(length);
  return count;
}

Shape strides_of(const TensorView& view) {
  return view.strides.empty() ? row_major_strides(view.shape) : view.strides;
}

bool is_row_major(const TensorView& view) {
  std::int64_t expected = 1;
  for (std::size_t dimension = view.strides.size(); dimension-- > 0;) {
    if (view.shape[dimension] != 1 && view.strides[dimension] != expected) return false;
    expected *= view.shape[dimension];
  }
  return true;
}

Spacing spacing_of(const Shape& shape, const Shape& strides) {
  std::vector<std::pair<std::int64_t, std::int64_t>> by_stride;
  for (std::size_t dimension = 0; dimension < shape.size(); ++dimension) {
    if (shape[dimension] > 1) by_stride.emplace_back(strides[dimension], shape[dimension]);
  }
  std::ranges::sort(by_stride);
  Spacing spacing;
  std::int64_t span = 1;
  for (const auto& [stride, length] : by_stride) {
    if (stride == spacing.row && span == spacing.row) spacing.row *= length;
    spacing.largest_gap = std::max(spacing.largest_gap, stride - span);
    span += (length - 1) * stride;
  }
  return spacing;
}

std::size_t widest_dimension(const Shape& shape, const Shape& strides) {
  const auto reach = [&](std::size_t it) { return shape[it] > 1 ? strides[it] : -1; };
  std::size_t widest = 0;
  for (std::size_t dimension = 1; dimension < shape.size(); ++dimension) {
    if (reach(dimension) > reach(widest)) widest = dimension;
  }
  return widest;
}

std::int64_t Block::source_span() const {
  std::int64_t span = 1;
  for (std::size_t dimension = 0; dimension < shape.size(); ++dimension) {
    span += (shape[dimension] - 1) * source_strides[dimension];
  }
  return span;
}

void for_each_block(const TensorView& view, std::int64_t first, std::int64_t count,
                    const std::function<void(const Block&)>& visit) {
  Block whole{.shape = {}, .source_strides = {}, .packed_strides = {}, .packed_offset = -first};
  const Shape strides = strides_of(view);
  // Merging dimensions that are adjacent in memory makes the innermost loop as long as it can be.
  for (std::size_t dimension = 0; dimension < view.shape.size(); ++dimension) {
    const std::int64_t length = view.shape[dimension];
    if (length == 1) continue;
    if (!whole.shape.empty() && whole.source_strides.back() == length * strides[dimension]) {
      whole.shape.back() *= length;
      whole.source_strides.back() = strides[dimension];
    } else {
      whole.shape.push_back(length);
      whole.source_strides.push_back(strides[dimension]);
    }
  }
  if (whole.shape.empty()) whole.shape = whole.source_strides = {1};
  whole.packed_strides = row_major_strides(whole.shape);
  cover(whole, 0, first, first + count, visit);
}

void split_block(const Block& block, const std::function<bool(const Block&)>& is_too_wide,
                 const std::function<void(const Block&)>& visit) {
  if (!is_too_wide(block)) return visit(block);
  const std::size_t widest = widest_dimension(block.shape, block.source_strides);
  const std::int64_t half = block.shape[widest] / 2;
  split_block(narrowed(block, widest, 0, half), is_too_wide, visit);
  split_block(narrowed(block, widest, half, block.shape[widest] - half), is_too_wide, visit);
}

void gather(const Block& block, std::size_t element_size, const std::byte* source, std::byte* packed) {
  copier_for(element_size)(block.shape, 0, source, block.source_strides, packed, block.packed_strides);
}

void scatter(const Block& block, std::size_t element_size, std::byte* source, const std::byte* packed) {
  copier_for(element_size)(block.shape, 0, packed, block.packed_strides, source, block.source_strides);
}

}  // namespace ckpt::internal
