#include "formats/foreign/foreign_file.hpp"

#include <algorithm>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/tree/dtype_traits.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

void read_strided(const StoredTensor& tensor, std::uint64_t first_byte, std::span<std::byte> packed) {
  const std::size_t element = size_of(tensor.dtype);
  const auto elements = [&](std::uint64_t bytes) { return static_cast<std::int64_t>(bytes / element); };
  const auto bytes = [&](std::int64_t count) { return static_cast<std::size_t>(count) * element; };
  const TensorView view{.dtype = tensor.dtype, .shape = tensor.shape, .strides = tensor.strides};
  Bytes buffer;
  for_each_block(view, elements(first_byte), elements(packed.size()), [&](const Block& whole) {
    // If a block needs few of the bytes that it spans, as in a large transposed matrix, short reads are
    // faster.
    const bool is_dense = static_cast<std::uint64_t>(whole.source_span()) / 8 <= element_count(whole.shape);
    const auto is_too_wide = [most = elements(is_dense ? 4 << 20 : 16 << 10)](const Block& block) {
      return block.source_span() > most;
    };
    split_block(whole, is_too_wide, [&](const Block& block) {
      buffer.resize(bytes(block.source_span()));
      tensor.storage->read(bytes(tensor.offset + block.source_offset), buffer);
      gather(block, element, buffer.data(), packed.data() + bytes(block.packed_offset));
    });
  });
}

// PyTorch conjugates and negates a tensor lazily, by setting a flag. This applies those flags to the data.
void flip_signs(const StoredTensor& tensor, std::span<std::byte> packed) {
  const DTypeTraits& traits = traits_of(tensor.dtype);
  for (std::size_t end = traits.width; end <= packed.size(); end += traits.width) {
    const bool is_imaginary = traits.size != traits.width && end % traits.size == 0;
    if (tensor.is_negated != (tensor.is_conjugated && is_imaginary)) packed[end - 1] ^= std::byte{0x80};
  }
}

bool lies_within_storage(const StoredTensor& tensor) {
  if (tensor.offset < 0 || (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()))
    return false;
  if (element_count(tensor.shape) == 0) return true;
  const Shape strides = strides_of({.shape = tensor.shape, .strides = tensor.strides});
  std::uint64_t room = tensor.storage->size() / size_of(tensor.dtype);
  if (static_cast<std::uint64_t>(tensor.offset) >= room) return false;
  room -= static_cast<std::uint64_t>(tensor.offset) + 1;
  for (std::size_t dimension = 0; dimension < strides.size(); ++dimension) {
    const auto steps = static_cast<std::uint64_t>(tensor.shape[dimension] - 1);
    const auto stride = static_cast<std::uint64_t>(strides[dimension]);
    if (steps > 0 && stride > room / steps) return false;
    room -= steps * stride;
  }
  return true;
}

}  // namespace

void StoredTensor::read(std::uint64_t first_byte, std::span<std::byte> packed) const {
  if (packed.empty()) return;
  if (is_row_major({.shape = shape, .strides = strides})) {
    storage->read(static_cast<std::uint64_t>(offset) * size_of(dtype) + first_byte, packed);
  } else {
    read_strided(*this, first_byte, packed);
  }
  if (is_conjugated || is_negated) flip_signs(*this, packed);
}

SavedTensor ForeignFile::add(StoredTensor tensor) {
  SavedTensor saved{.id = tensors_.size(), .dtype = tensor.dtype, .shape = tensor.shape};
  const auto bytes = checked_byte_size(tensor.dtype, tensor.shape);
  if (!bytes || !lies_within_storage(tensor))
    fail(ErrorCode::damaged, "a tensor of {} does not fit the {} bytes of its storage", describe(saved),
         tensor.storage->size());
  if (*bytes > std::max(tensor.storage->size(), limits::expanded_bytes))
    fail(ErrorCode::unsupported, "a tensor of {} is expanded from only {} bytes", describe(saved),
         tensor.storage->size());
  if (tensor.is_negated && traits_of(tensor.dtype).kind != NumberKind::floating)
    fail(ErrorCode::unsupported, "a tensor of {} is marked as negated", describe(saved));
  if (saved.id == limits::tensors) fail(ErrorCode::unsupported, "it has over {} tensors", limits::tensors);
  if (*bytes > 0) {
    Shape key{reinterpret_cast<std::intptr_t>(tensor.storage.get()),
              static_cast<std::int64_t>(tensor.dtype),
              tensor.offset,
              tensor.is_conjugated,
              tensor.is_negated,
              std::ssize(tensor.shape)};
    key.insert(key.end(), tensor.shape.begin(), tensor.shape.end());
    key.insert(key.end(), tensor.strides.begin(), tensor.strides.end());
    saved.id = ids_.try_emplace(std::move(key), saved.id).first->second;
  }
  if (saved.id == tensors_.size()) tensors_.push_back(std::move(tensor));
  return saved;
}

Value ForeignFile::absorb(const ForeignFile& other) {
  const std::size_t first = tensors_.size();
  tensors_.insert(tensors_.end(), other.tensors_.begin(), other.tensors_.end());
  warnings.insert(warnings.end(), other.warnings.begin(), other.warnings.end());
  checks.insert(checks.end(), other.checks.begin(), other.checks.end());
  checked_bytes += other.checked_bytes;
  is_checked_by_reading |= other.is_checked_by_reading;
  if (tensors_.size() > limits::tensors)
    fail(ErrorCode::unsupported, "it has over {} tensors", limits::tensors);
  return map_leaves(other.root, "", [&](const std::string& /*path*/, const Value& leaf) -> Value {
    const auto* saved = leaf.get_if<SavedTensor>();
    return saved ? SavedTensor{first + saved->id, saved->dtype, saved->shape} : leaf;
  });
}

void stream_tensor(const SavedTensor& tensor, const ReadTensor& read, Bytes& buffer, const Sink& sink) {
  const std::uint64_t size = byte_size(tensor.dtype, tensor.shape);
  for (std::uint64_t done = 0; done < size; done += stream_bytes) {
    const std::size_t count = std::min<std::uint64_t>(stream_bytes, size - done);
    if (buffer.size() < count) buffer.resize(count);
    read(tensor, done, std::span(buffer).first(count));
    sink(std::span(buffer).first(count));
  }
}

}  // namespace ckpt::internal
