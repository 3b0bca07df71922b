// The kernels of the sliced code for AVX2, which move 32 bytes through a node at a time, and for AVX-512,
// which move 64. Each is compiled once for every choice of which children have a list.
#include <immintrin.h>

#include <array>
#include <bit>
#include <cstring>

#include "formats/native/sliced_kernels.hpp"
#include "formats/simd.hpp"

namespace ckpt::internal::sliced {
namespace {

std::size_t ones_in(std::uint64_t bits) { return static_cast<std::size_t>(std::popcount(bits)); }

// For each pattern of 8 bits, the places of its ones.
constexpr auto places_of_ones = [] {
  std::array<std::uint64_t, 256> places{};
  for (std::size_t bits = 0; bits < places.size(); ++bits) {
    for (std::uint64_t place = 8; place-- > 0;) {
      if (bits >> place & 1) places[bits] = places[bits] << 8 | place;
    }
  }
  return places;
}();

// A merge takes each of 16 bytes from place n of the right child, written as n, or of the left, written as
// ~n. Those places are the sum of one row for the first 8 bits and one for the second. The second row assumes
// that the first 8 were all lefts. Each right among them adds 1 to a right's n, and also to a left's ~n.
using Sources = std::array<std::array<std::uint64_t, 2>, 256>;

constexpr Sources make_sources(bool is_second) {
  Sources sources{};
  for (std::size_t bits = 0; bits < sources.size(); ++bits) {
    std::uint64_t places = 0, lefts = is_second ? 8 : 0, rights = 0;
    for (std::size_t place = 0; place < 8; ++place)
      places |= (bits >> place & 1 ? rights++ : 255 - lefts++) << 8 * place;
    sources[bits] = {is_second ? 0 : places, is_second ? places : rights * every_byte};
  }
  return sources;
}

alignas(16) constexpr Sources first_sources = make_sources(false);
alignas(16) constexpr Sources second_sources = make_sources(true);

// Returns the offset in a table, with 16 bytes to a row, of the row for one byte of `sides`.
std::size_t row_offset(std::uint32_t sides, std::size_t byte) {
  return std::uint64_t{sides} << 4 >> 8 * byte & 0xFF0;
}

template <typename Table>
const Byte* row_of(const Table& table, std::uint32_t sides, std::size_t byte) {
  return reinterpret_cast<const Byte*>(&table) + row_offset(sides, byte);
}

struct Avx2 {
  CKPT_AVX2 static __m128i load_16(const Byte* from) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  }
  CKPT_AVX2 static __m256i load_32(const Byte* from) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  }
  CKPT_AVX2 static void store_32(Byte* to, __m256i bytes) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bytes);
  }

  CKPT_AVX2 static void look_up(const Byte* values, std::size_t count, Byte lowest, const Byte* table,
                                Byte* out) {
    const __m256i low = _mm256_broadcastsi128_si256(load_16(table));
    const __m256i high = _mm256_broadcastsi128_si256(load_16(table + 16));
    std::size_t done = 0;
    for (; done + 32 <= count; done += 32) {
      const __m256i places = _mm256_min_epu8(
          _mm256_sub_epi8(load_32(values + done), _mm256_set1_epi8(static_cast<char>(lowest))),
          _mm256_set1_epi8(31));
      store_32(out + done,
               _mm256_blendv_epi8(_mm256_shuffle_epi8(low, places), _mm256_shuffle_epi8(high, places),
                                  _mm256_slli_epi16(places, 3)));
    }
    portable_kernels.look_up(values + done, count - done, lowest, table, out + done);
  }

  CKPT_AVX2 static __m128i load_8(const void* from) {
    return _mm_loadl_epi64(static_cast<const __m128i*>(from));
  }
  CKPT_AVX2 static void store_8(void* to, __m128i bytes) {
    _mm_storel_epi64(static_cast<__m128i*>(to), bytes);
  }

  template <bool HasLeft, bool HasRight>
  CKPT_AVX2 static std::size_t partition(const Byte* ranks, std::size_t count, Byte first_right, Byte* bits,
                                         Byte* left, Byte* right) {
    const __m256i last_left = _mm256_set1_epi8(static_cast<char>(first_right - 1));
    std::size_t rights = 0;
    for (const Byte* const end = ranks + count; ranks < end; ranks += 32, bits += 4) {
      const auto sides =
          static_cast<std::uint32_t>(_mm256_movemask_epi8(_mm256_cmpgt_epi8(load_32(ranks), last_left)));
      std::memcpy(bits, &sides, sizeof sides);
      if (!HasLeft || !HasRight) rights += ones_in(sides);
#pragma GCC unroll 4
      for (std::size_t group = 0; group < 4; ++group) {
        const __m128i eight = load_8(ranks + 8 * group);
        if (HasLeft && HasRight) {
          const __m128i parts = _mm_shuffle_epi8(eight, load_16(row_of(to_children, sides, group)));
          store_8(left + 8 * group, parts);
          _mm_storeh_pi(reinterpret_cast<__m64*>(right + rights), _mm_castsi128_ps(parts));
          rights += ones_in(row_offset(sides, group));
          left -= ones_in(row_offset(sides, group));
        } else if (HasLeft || HasRight) {
          const std::size_t kept = (HasLeft ? ~sides : sides) >> 8 * group & 0xFF;
          Byte*& list = HasLeft ? left : right;
          store_8(list, _mm_shuffle_epi8(eight, load_8(&places_of_ones[kept])));
          list += ones_in(kept);
        }
      }
      if (HasLeft && HasRight) left += 32;
    }
    return rights;
  }

  CKPT_AVX2 static __m256i load_halves(const Byte* low, const Byte* high) {
    return _mm256_set_m128i(load_16(high), load_16(low));
  }

  // Returns the sources of 32 bytes. Only their signs are right unless `NeedsPlaces`.
  template <bool NeedsPlaces>
  CKPT_AVX2 static __m256i sources_for(std::uint32_t sides) {
    if (NeedsPlaces) {
      return _mm256_add_epi8(load_halves(row_of(first_sources, sides, 0), row_of(first_sources, sides, 2)),
                             load_halves(row_of(second_sources, sides, 1), row_of(second_sources, sides, 3)));
    }
    const __m256i spread =
        _mm256_shuffle_epi8(_mm256_set1_epi32(static_cast<int>(sides)),
                            _mm256_set_epi64x(3 * every_byte, 2 * every_byte, every_byte, 0));
    const __m256i own_bit = _mm256_set1_epi64x(static_cast<std::int64_t>(0x8040201008040201));
    return _mm256_cmpeq_epi8(_mm256_and_si256(spread, own_bit), _mm256_setzero_si256());
  }

  // A shuffle stays within its half of the register, so each half is loaded with the 16 bytes that it may
  // take.
  template <bool HasLeft, bool HasRight>
  CKPT_AVX2 static void merge(const Byte* bits, std::size_t count, Child left, Child right, Byte* out) {
    __m256i lefts = _mm256_set1_epi8(static_cast<char>(left.value));
    __m256i rights = _mm256_set1_epi8(static_cast<char>(right.value));
    for (const Byte* const end = out + count; out < end; out += 32, bits += 4) {
      const auto sides = load<std::uint32_t>(bits);
      const __m256i sources = sources_for<(HasLeft || HasRight)>(sides);
      const std::size_t early_rights = ones_in(sides & 0xFFFF);
      if (HasLeft) {
        lefts = _mm256_shuffle_epi8(load_halves(left.list, left.list + 16 - early_rights),
                                    _mm256_xor_si256(sources, _mm256_set1_epi8(-1)));
        left.list += 32 - ones_in(sides);
      }
      if (HasRight) {
        rights = _mm256_shuffle_epi8(load_halves(right.list, right.list + early_rights), sources);
        right.list += ones_in(sides);
      }
      store_32(out, HasLeft && HasRight ? _mm256_or_si256(lefts, rights)
                                        : _mm256_blendv_epi8(rights, lefts, sources));
    }
  }
};

struct Avx512 {
  template <bool HasLeft, bool HasRight>
  CKPT_AVX512 static std::size_t partition(const Byte* ranks, std::size_t count, Byte first_right, Byte* bits,
                                           Byte* left, Byte* right) {
    std::size_t rights = 0;
    for (std::size_t step = 0; 64 * step < count; ++step) {
      const __m512i all = _mm512_loadu_si512(ranks + 64 * step);
      const std::uint64_t sides =
          _mm512_cmpge_epu8_mask(all, _mm512_set1_epi8(static_cast<char>(first_right)));
      std::memcpy(bits + 8 * step, &sides, sizeof sides);
      if (HasLeft)
        _mm512_storeu_si512(left + 64 * step - rights, _mm512_mask_compress_epi8(all, ~sides, all));
      if (HasRight) _mm512_storeu_si512(right + rights, _mm512_mask_compress_epi8(all, sides, all));
      rights += ones_in(sides);
    }
    return rights;
  }

  template <bool HasLeft, bool HasRight>
  CKPT_AVX512 static void merge(const Byte* bits, std::size_t count, Child left, Child right, Byte* out) {
    const __m512i left_values = _mm512_set1_epi8(static_cast<char>(left.value));
    const __m512i right_values = _mm512_set1_epi8(static_cast<char>(right.value));
    std::size_t rights = 0;
    for (std::size_t step = 0; 64 * step < count; ++step) {
      const auto sides = load<std::uint64_t>(bits + 8 * step);
      __m512i all = _mm512_mask_blend_epi8(sides, left_values, right_values);
      if (HasLeft)
        all = _mm512_mask_expand_epi8(all, ~sides, _mm512_loadu_si512(left.list + 64 * step - rights));
      if (HasRight) all = _mm512_mask_expand_epi8(all, sides, _mm512_loadu_si512(right.list + rights));
      _mm512_storeu_si512(out + 64 * step, all);
      rights += ones_in(sides);
    }
  }
};

template <typename Wide>
std::size_t partition_with(const Byte* ranks, std::size_t count, Byte first_right, Byte* bits, Byte* left,
                           Byte* right) {
  constexpr std::array kernels{Wide::template partition<false, false>, Wide::template partition<false, true>,
                               Wide::template partition<true, false>, Wide::template partition<true, true>};
  return kernels[(left ? 2 : 0) + (right ? 1 : 0)](ranks, count, first_right, bits, left, right);
}

template <typename Wide>
void merge_with(const Byte* bits, std::size_t count, Child left, Child right, Byte* out) {
  constexpr std::array kernels{Wide::template merge<false, false>, Wide::template merge<false, true>,
                               Wide::template merge<true, false>, Wide::template merge<true, true>};
  kernels[(left.list ? 2 : 0) + (right.list ? 1 : 0)](bits, count, left, right, out);
}

}  // namespace

const Kernels avx2_kernels{Avx2::look_up, partition_with<Avx2>, merge_with<Avx2>};
const Kernels avx512_kernels{Avx2::look_up, partition_with<Avx512>, merge_with<Avx512>};

}  // namespace ckpt::internal::sliced
