#include "formats/native/chunk_codec.hpp"

#include <zstd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <new>

#include "formats/fail.hpp"
#include "formats/native/planes.hpp"
#include "formats/tree/dtype_traits.hpp"

namespace ckpt::internal {
namespace {

using PlaneSize = std::uint32_t;
constexpr std::size_t layout_bytes = 2;
constexpr std::size_t smallest_worth_encoding = 256;

constexpr std::size_t header_bytes(std::size_t width) { return layout_bytes + width * sizeof(PlaneSize); }

// Two random bytes are equal once in 256 times. A plane that does no better is not worth a try.
bool looks_compressible(ByteSpan plane) {
  const std::size_t stride = plane.size() / 2048 | 1;  // odd, so as not to fall in step with rows
  std::array<std::uint32_t, 256> seen{};
  std::uint64_t samples = 0;
  std::uint64_t equal_pairs = 0;
  for (std::size_t position = 0; position < plane.size(); position += stride, ++samples) {
    equal_pairs += seen[static_cast<std::size_t>(plane[position])]++;
  }
  const std::uint64_t pairs = samples * (samples - 1) / 2;
  return equal_pairs * 256 * 100 > pairs * 115;
}

}  // namespace

ChunkEncoder::ChunkEncoder() : zstd_(ZSTD_createCCtx(), ZSTD_freeCCtx) {
  if (!zstd_) throw std::bad_alloc();
  // The gain is in entropy coding. With the match search all but off, zstd is three times as fast.
  ZSTD_CCtx_setParameter(zstd_.get(), ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setParameter(zstd_.get(), ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(zstd_.get(), ZSTD_c_hashLog, 6);
}

// Returns 0 if the plane does not fit.
std::size_t ChunkEncoder::store_plane(ByteSpan plane, std::span<std::byte> out) {
  if (looks_compressible(plane)) {
    const std::size_t room = std::min(out.size(), plane.size() - 1);
    const std::size_t size = ZSTD_compress2(zstd_.get(), out.data(), room, plane.data(), plane.size());
    if (!ZSTD_isError(size)) return size;
    ZSTD_CCtx_reset(zstd_.get(), ZSTD_reset_session_only);
  }
  if (plane.size() > out.size()) return 0;
  std::memcpy(out.data(), plane.data(), plane.size());
  return plane.size();
}

EncodedChunk ChunkEncoder::encode(DType dtype, ByteSpan raw, std::byte* out) {
  const auto store_raw = [&] {
    std::ranges::copy(raw, out);
    return EncodedChunk{Encoding::raw, raw.size()};
  };
  if (raw.size() < smallest_worth_encoding) return store_raw();

  const DTypeTraits& traits = traits_of(dtype);
  const PlaneLayout layout{.width = traits.width,
                           .rotate = traits.kind == NumberKind::floating && traits.width > 1};
  const std::size_t count = raw.size() / layout.width;
  grow(planes_, raw.size());
  split_planes(layout, raw.data(), count, planes_.data());

  out[0] = static_cast<std::byte>(layout.width);
  out[1] = static_cast<std::byte>(layout.rotate);
  std::size_t used = header_bytes(layout.width);
  for (std::size_t plane = 0; plane < layout.width; ++plane) {
    const auto size = static_cast<PlaneSize>(
        store_plane({planes_.data() + plane * count, count}, {out + used, raw.size() - used}));
    if (size == 0) return store_raw();
    std::memcpy(out + header_bytes(plane), &size, sizeof size);
    used += size;
  }
  return {Encoding::planes, used};
}

ChunkDecoder::ChunkDecoder() : zstd_(ZSTD_createDCtx(), ZSTD_freeDCtx) {
  if (!zstd_) throw std::bad_alloc();
}

void ChunkDecoder::decode(Encoding encoding, ByteSpan stored, std::span<std::byte> raw) {
  const auto require = [](bool holds) {
    if (!holds) fail(ErrorCode::damaged, "a chunk is malformed");
  };
  if (encoding == Encoding::raw) {
    require(stored.size() == raw.size());
    std::ranges::copy(stored, raw.begin());
    return;
  }
  require(stored.size() >= layout_bytes && stored[1] <= std::byte{1});
  const PlaneLayout layout{.width = static_cast<std::size_t>(stored[0]), .rotate = stored[1] == std::byte{1}};
  require(std::has_single_bit(layout.width) && layout.width <= 8 && raw.size() % layout.width == 0);
  require(stored.size() >= header_bytes(layout.width));

  const std::size_t count = raw.size() / layout.width;
  grow(planes_, raw.size());
  std::array<const std::byte*, 8> planes{};
  ByteSpan rest = stored.subspan(header_bytes(layout.width));
  for (std::size_t plane = 0; plane < layout.width; ++plane) {
    PlaneSize size = 0;
    std::memcpy(&size, stored.data() + header_bytes(plane), sizeof size);
    require(size <= rest.size() && size <= count);
    planes[plane] = rest.data();
    if (size < count) {
      std::byte* target = planes_.data() + plane * count;
      require(ZSTD_decompressDCtx(zstd_.get(), target, count, rest.data(), size) == count);
      planes[plane] = target;
    }
    rest = rest.subspan(size);
  }
  require(rest.empty());
  join_planes(layout, planes.data(), count, raw.data());
}

}  // namespace ckpt::internal
