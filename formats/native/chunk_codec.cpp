#include "formats/native/chunk_codec.hpp"

#include <zstd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <new>
#include <utility>

#include "formats/fail.hpp"
#include "formats/simd.hpp"
#include "formats/tree/dtype_traits.hpp"

namespace ckpt::internal {
namespace {

using PlaneSize = std::uint32_t;
constexpr std::size_t layout_bytes = 2;
constexpr std::size_t smallest_worth_encoding = 256;

// Decoded bytes are joined, hashed and stored this many at a time. That is few enough for the stores to reach
// the memory while the next bytes are being worked on.
constexpr std::size_t joined_bytes = 4096;

void require(bool holds) {
  if (!holds) fail(ErrorCode::damaged, "a chunk is malformed");
}

constexpr std::size_t header_bytes(std::size_t width) { return layout_bytes + width * sizeof(PlaneSize); }

Histogram sample_of(ByteSpan plane) {
  // The stride is odd so that the samples do not all come from the same columns of a matrix.
  const std::size_t stride = plane.size() / 2048 | 1;
  Histogram seen{};
  for (std::size_t position = 0; position < plane.size(); position += stride)
    ++seen[static_cast<std::size_t>(plane[position])];
  return seen;
}

// Returns whether a sample of the floats includes a negative one. If none is negative, as in Adam's second
// moments, rotating would only move a constant sign bit into a second plane.
bool has_negatives(ByteSpan floats, std::size_t width) {
  const std::size_t stride = (floats.size() / width / 32 | 1) * width;
  for (std::size_t sign = width - 1; sign < floats.size(); sign += stride) {
    if (floats[sign] >= std::byte{0x80}) return true;
  }
  return false;
}

// Two random bytes are equal once in 256 times. Compression is tried only if two bytes of the sample are
// equal at least 15% more often than that.
bool looks_compressible(const Histogram& sample) {
  std::uint32_t all = 0, squares = 0;
  for (const std::uint32_t count : sample) {
    all += count;
    squares += count * count;
  }
  return std::uint64_t{squares - all} * 256 * 100 > std::uint64_t{all} * (all - 1) * 115;
}

}  // namespace

ChunkEncoder::ChunkEncoder() : zstd_(ZSTD_createCCtx(), ZSTD_freeCCtx) {
  if (!zstd_) throw std::bad_alloc();
  // Nearly all of the gain comes from entropy coding, and zstd is three times as fast when it hardly searches
  // for matches.
  ZSTD_CCtx_setParameter(zstd_.get(), ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setParameter(zstd_.get(), ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(zstd_.get(), ZSTD_c_hashLog, 6);
  // Searching only once every 2 KiB still finds runs of zeros. But zstd then skips entropy coding unless
  // ZSTD_c_literalCompressionMode forces it. A later zstd may refuse that experimental parameter, so the
  // sparse search is used only if it is accepted.
  if (!ZSTD_isError(ZSTD_CCtx_setParameter(zstd_.get(), ZSTD_c_experimentalParam5, 1)))
    ZSTD_CCtx_setParameter(zstd_.get(), ZSTD_c_targetLength, 2048);
}

// Returns the compressed bytes, or the plane itself if it does not compress.
ByteSpan ChunkEncoder::compress(ByteSpan plane) {
  const Histogram sample = sample_of(plane);
  if (!looks_compressible(sample)) return plane;
  grow(compressed_, plane.size() + sliced::slack);
  if (const auto size = sliced::encode(plane, sample, {compressed_.data(), plane.size() - 1}, *lists_))
    return {compressed_.data(), *size};
  const std::size_t size =
      ZSTD_compress2(zstd_.get(), compressed_.data(), plane.size() - 1, plane.data(), plane.size());
  if (!ZSTD_isError(size)) return {compressed_.data(), size};
  ZSTD_CCtx_reset(zstd_.get(), ZSTD_reset_session_only);
  return plane;
}

EncodedChunk ChunkEncoder::encode(DType dtype, ByteSpan raw, std::byte* out) {
  const auto store_raw = [&] {
    std::ranges::copy(raw, out);
    return EncodedChunk{Encoding::raw, raw.size()};
  };
  if (raw.size() < smallest_worth_encoding) return store_raw();

  const DTypeTraits& traits = traits_of(dtype);
  const PlaneLayout layout{
      .width = traits.width,
      .rotate = traits.kind == NumberKind::floating && traits.width > 1 && has_negatives(raw, traits.width)};
  const std::size_t count = raw.size() / layout.width;
  // The planes are split directly into `out`. Usually only the last ones compress, so the others are already
  // in their final place.
  std::byte* planes = out + header_bytes(layout.width);
  split_planes(layout, raw.data(), count, planes);

  out[0] = static_cast<std::byte>(layout.width);
  out[1] = static_cast<std::byte>(layout.rotate);
  std::size_t used = header_bytes(layout.width);
  for (std::size_t plane = 0; plane < layout.width; ++plane) {
    const ByteSpan stored = compress({planes + plane * count, count});
    if (stored.data() != out + used) std::memmove(out + used, stored.data(), stored.size());
    const auto size = static_cast<PlaneSize>(stored.size());
    std::memcpy(out + header_bytes(plane), &size, sizeof size);
    used += size;
  }
  return used <= raw.size() ? EncodedChunk{Encoding::planes, used} : store_raw();
}

ChunkDecoder::ChunkDecoder() : zstd_(ZSTD_createDCtx(), ZSTD_freeDCtx) {
  if (!zstd_) throw std::bad_alloc();
}

PlaneLayout ChunkDecoder::open_planes(ByteSpan stored, std::size_t size) {
  require(stored.size() >= layout_bytes && stored[1] <= std::byte{1});
  const PlaneLayout layout{.width = static_cast<std::size_t>(stored[0]), .rotate = stored[1] == std::byte{1}};
  require(std::has_single_bit(layout.width) && layout.width <= planes_.size() && size % layout.width == 0);
  require(stored.size() >= header_bytes(layout.width));

  const std::size_t count = size / layout.width;
  ByteSpan rest = stored.subspan(header_bytes(layout.width));
  for (std::size_t number = 0; number < layout.width; ++number) {
    PlaneSize stored_size = 0;
    std::memcpy(&stored_size, stored.data() + header_bytes(number), sizeof stored_size);
    require(stored_size <= rest.size() && stored_size <= count);
    const ByteSpan bytes = std::exchange(rest, rest.subspan(stored_size)).first(stored_size);
    Plane& plane = planes_[number];
    if (bytes.size() == count) {
      plane.bytes = bytes.data();
    } else if (is_sliced(bytes)) {
      plane.bytes = nullptr;
      require(plane.decoder.start(bytes));
    } else {
      grow(unpacked_, size);
      std::byte* target = unpacked_.data() + number * count;
      require(ZSTD_decompressDCtx(zstd_.get(), target, count, bytes.data(), bytes.size()) == count);
      plane.bytes = target;
    }
  }
  require(rest.empty());
  return layout;
}

void ChunkDecoder::decode(Encoding encoding, ByteSpan stored, std::size_t size, std::byte* raw,
                          Hasher* hasher) {
  const auto deliver = [&](ByteSpan bytes) {
    if (raw) copy_past_cache(std::exchange(raw, raw + bytes.size()), bytes.data(), bytes.size());
    if (hasher) hasher->add(bytes);
  };
  if (encoding == Encoding::raw) {
    require(stored.size() == size);
    deliver(stored);
    return finish_copies_past_cache();
  }
  const PlaneLayout layout = open_planes(stored, size);
  const std::size_t count = size / layout.width, room = sliced::block_bytes + sliced::slack;
  grow(blocks_, layout.width * room);
  alignas(64) std::array<std::byte, joined_bytes> joined;
  std::array<const std::byte*, 8> next{};
  for (std::size_t done = 0; done < count; done += sliced::block_bytes) {
    const std::size_t block = std::min(sliced::block_bytes, count - done);
    for (std::size_t number = 0; number < layout.width; ++number) {
      Plane& plane = planes_[number];
      std::byte* decoded = blocks_.data() + number * room;
      require(plane.bytes || plane.decoder.read_block({decoded, block}, *lists_));
      next[number] = plane.bytes ? plane.bytes + done : decoded;
    }
    for (std::size_t left = block; left > 0;) {
      const std::size_t numbers = std::min(left, joined_bytes / layout.width);
      join_planes(layout, next.data(), numbers, joined.data());
      deliver({joined.data(), numbers * layout.width});
      for (std::size_t number = 0; number < layout.width; ++number) next[number] += numbers;
      left -= numbers;
    }
  }
  finish_copies_past_cache();
  for (const Plane& plane : std::span(planes_).first(layout.width))
    require(plane.bytes || plane.decoder.is_at_end());
}

}  // namespace ckpt::internal
