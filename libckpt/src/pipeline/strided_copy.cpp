#include "pipeline/strided_copy.hpp"

#include <functional>
#include <utility>

#include "formats/native/limits.hpp"
#include "formats/tree/layout.hpp"

namespace ckpt::internal {
namespace {

// Rows that are shorter and closer together than this are moved with their gaps, because a copy for each
// would take far longer.
constexpr std::size_t least_copied_row = 256;
constexpr std::size_t least_skipped_gap = 4096;

// Each box becomes a piece and fills at least a third of a buffer. So a tensor of up to this size stays well
// within the format's limit on pieces.
constexpr std::uint64_t largest_split_tensor = limits::pieces_per_tensor * buffer_bytes / 4;

void for_each_block(const Slice& slice, const std::function<void(const Block&)>& visit) {
  const std::size_t element = size_of(slice.tensor->dtype);
  for_each_block(*slice.tensor, static_cast<std::int64_t>(slice.offset / element),
                 static_cast<std::int64_t>(slice.size / element), visit);
}

std::size_t bytes_for(const Slice& slice, std::int64_t elements) {
  return static_cast<std::size_t>(elements) * size_of(slice.tensor->dtype);
}

std::byte* start_of(const Slice& slice, const Block& block) {
  return static_cast<std::byte*>(slice.tensor->data) + bytes_for(slice, block.source_offset);
}

void copy_block(const Slice& slice, const Block& block, std::byte* strided, Direction direction) {
  const std::size_t element = size_of(slice.tensor->dtype);
  std::byte* packed = slice.packed + bytes_for(slice, block.packed_offset);
  if (direction == Direction::out_of_tensor) {
    gather(block, element, strided, packed);
  } else {
    scatter(block, element, strided, packed);
  }
}

// Moves blocks of one slice through the bounce buffer, as many at a time as it holds.
class Bouncer {
 public:
  Bouncer(const Slice& slice, Direction direction, std::byte* bounce)
      : slice_(slice), device_(*slice.tensor->device), direction_(direction), bounce_(bounce) {}

  void add(const Block& block) {
    const std::size_t span = bytes_for(slice_, block.source_span());
    // The gaps must be read, so that they are written back as they were. They may hold another block's
    // elements, so no other block may be on its way then.
    const bool keeps_gaps =
        direction_ == Direction::into_tensor && !is_dense(block.shape, block.source_strides);
    if (keeps_gaps || used_ + span > buffer_bytes) flush();
    std::byte* place = bounce_ + std::exchange(used_, used_ + span);
    if (direction_ == Direction::out_of_tensor || keeps_gaps)
      device_.copy_to_host(place, start_of(slice_, block), span);
    if (direction_ == Direction::out_of_tensor) {
      arriving_.emplace_back(block, place);
      return;
    }
    if (keeps_gaps) device_.mark_copies()();
    copy_block(slice_, block, place, direction_);
    device_.copy_to_device(start_of(slice_, block), place, span);
    if (keeps_gaps) flush();
  }

  void flush() {
    if (std::exchange(used_, 0) == 0) return;
    device_.mark_copies()();
    for (const auto& [block, place] : std::exchange(arriving_, {}))
      copy_block(slice_, block, place, direction_);
  }

 private:
  const Slice& slice_;
  Device& device_;
  Direction direction_;
  std::byte* bounce_;
  std::size_t used_ = 0;
  std::vector<std::pair<Block, std::byte*>> arriving_;
};

}  // namespace

void copy_strided_on_host(const Slice& slice, Direction direction) {
  for_each_block(slice,
                 [&](const Block& block) { copy_block(slice, block, start_of(slice, block), direction); });
}

void copy_strided_on_device(const Slice& slice, Direction direction, HostBuffer& bounce) {
  // A restore has to read a block's gaps and write them back, so it tries to split any block with gaps.
  const std::uint64_t most_per_element = direction == Direction::out_of_tensor ? 2 : 1;
  const auto is_too_wide = [&](const Block& block) {
    if (bytes_for(slice, block.source_span()) > buffer_bytes) return true;
    if (static_cast<std::uint64_t>(block.source_span()) <= most_per_element * element_count(block.shape))
      return false;
    const auto [row, gap] = spacing_of(block.shape, block.source_strides);
    return bytes_for(slice, row) >= least_copied_row || bytes_for(slice, gap) >= least_skipped_gap;
  };
  Bouncer bouncer(slice, direction, bounce.reserve(buffer_bytes, slice.tensor->device.get()));
  for_each_block(slice, [&](const Block& whole) {
    split_block(whole, is_too_wide, [&](const Block& block) { bouncer.add(block); });
  });
  bouncer.flush();
}

bool streams_well(const TensorView& view) {
  return !view.device || is_row_major(view) ||
         (byte_size(view.dtype, view.shape) <= buffer_bytes && is_dense(view.shape, view.strides));
}

std::vector<Box> compact_boxes(const TensorView& view, std::uint64_t max_bytes) {
  const Shape strides = strides_of(view);
  std::vector<Box> boxes, waiting{box_of(view)};
  while (!waiting.empty()) {
    Box& second = waiting.back();
    if (byte_size(view.dtype, second.shape) <= max_bytes) {
      boxes.push_back(std::move(second));
      waiting.pop_back();
      continue;
    }
    const std::size_t widest = widest_dimension(second.shape, strides);
    Box first = second;
    first.shape[widest] /= 2;
    second.shape[widest] -= first.shape[widest];
    second.offset[widest] += first.shape[widest];
    waiting.push_back(std::move(first));
  }
  return boxes;
}

std::vector<Box> boxes_to_stream(const TensorView& view) {
  if (!view.device || is_row_major(view) || byte_size(view.dtype, view.shape) <= buffer_bytes ||
      byte_size(view.dtype, view.whole_shape()) > largest_split_tensor)
    return {};
  return compact_boxes(view, buffer_bytes);
}

}  // namespace ckpt::internal
