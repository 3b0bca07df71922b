// The compiler vectorizes the loops of planes.cpp by widening and narrowing each byte, which takes about
// three times as many instructions as these shuffles.
#include "formats/native/planes_x86.hpp"

#include <immintrin.h>

#include "formats/simd.hpp"

namespace ckpt::internal {
namespace {

// Several planes are read or written at once, and in short bursts, which the processor's own prefetcher does
// not follow well.
constexpr std::size_t prefetch_distance = 8192;

CKPT_AVX2 __m256i load_ahead(const std::byte* from) {
  __builtin_prefetch(from + prefetch_distance);
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

CKPT_AVX2 void store_vector(std::byte* to, __m256i bytes) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bytes);
}

template <int Bits>
CKPT_AVX2 __m256i rotated_16(__m256i words) {
  return _mm256_or_si256(_mm256_slli_epi16(words, Bits), _mm256_srli_epi16(words, 16 - Bits));
}

template <int Bits>
CKPT_AVX2 __m256i rotated_32(__m256i words) {
  return _mm256_or_si256(_mm256_slli_epi32(words, Bits), _mm256_srli_epi32(words, 32 - Bits));
}

// Each of these four handles 32 numbers. Packing and unpacking stay within each half of a register, so a
// permutation on the planes' side puts the bytes in order.

CKPT_AVX2 void split_2(const std::byte* numbers, bool rotate, std::byte* planes, std::size_t plane_bytes) {
  __m256i first = load_ahead(numbers), second = load_ahead(numbers + 32);
  if (rotate) {
    first = rotated_16<1>(first);
    second = rotated_16<1>(second);
  }
  const __m256i mask = _mm256_set1_epi16(0xFF);
  const __m256i low = _mm256_packus_epi16(_mm256_and_si256(first, mask), _mm256_and_si256(second, mask));
  const __m256i high = _mm256_packus_epi16(_mm256_srli_epi16(first, 8), _mm256_srli_epi16(second, 8));
  store_vector(planes, _mm256_permute4x64_epi64(low, 0xD8));
  store_vector(planes + plane_bytes, _mm256_permute4x64_epi64(high, 0xD8));
}

CKPT_AVX2 void join_2(const std::byte* const* planes, std::size_t first, bool rotate, std::byte* numbers) {
  const __m256i low = _mm256_permute4x64_epi64(load_ahead(planes[0] + first), 0xD8);
  const __m256i high = _mm256_permute4x64_epi64(load_ahead(planes[1] + first), 0xD8);
  const __m256i front = _mm256_unpacklo_epi8(low, high), back = _mm256_unpackhi_epi8(low, high);
  store_vector(numbers, rotate ? rotated_16<15>(front) : front);
  store_vector(numbers + 32, rotate ? rotated_16<15>(back) : back);
}

CKPT_AVX2 __m256i sorted_by_plane(const std::byte* numbers, bool rotate) {
  const __m256i words = load_ahead(numbers);
  const __m128i places = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return _mm256_shuffle_epi8(rotate ? rotated_32<1>(words) : words, _mm256_broadcastsi128_si256(places));
}

CKPT_AVX2 void split_4(const std::byte* numbers, bool rotate, std::byte* planes, std::size_t plane_bytes) {
  const __m256i a = sorted_by_plane(numbers, rotate), b = sorted_by_plane(numbers + 32, rotate);
  const __m256i c = sorted_by_plane(numbers + 64, rotate), d = sorted_by_plane(numbers + 96, rotate);
  const __m256i low_ab = _mm256_unpacklo_epi32(a, b), high_ab = _mm256_unpackhi_epi32(a, b);
  const __m256i low_cd = _mm256_unpacklo_epi32(c, d), high_cd = _mm256_unpackhi_epi32(c, d);
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  store_vector(planes, _mm256_permutevar8x32_epi32(_mm256_unpacklo_epi64(low_ab, low_cd), order));
  store_vector(planes + plane_bytes,
               _mm256_permutevar8x32_epi32(_mm256_unpackhi_epi64(low_ab, low_cd), order));
  store_vector(planes + 2 * plane_bytes,
               _mm256_permutevar8x32_epi32(_mm256_unpacklo_epi64(high_ab, high_cd), order));
  store_vector(planes + 3 * plane_bytes,
               _mm256_permutevar8x32_epi32(_mm256_unpackhi_epi64(high_ab, high_cd), order));
}

CKPT_AVX2 void store_words(std::byte* numbers, __m256i words, bool rotate) {
  store_vector(numbers, rotate ? rotated_32<31>(words) : words);
}

CKPT_AVX2 void join_4(const std::byte* const* planes, std::size_t first, bool rotate, std::byte* numbers) {
  const __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
  const __m256i a = _mm256_permutevar8x32_epi32(load_ahead(planes[0] + first), order);
  const __m256i b = _mm256_permutevar8x32_epi32(load_ahead(planes[1] + first), order);
  const __m256i c = _mm256_permutevar8x32_epi32(load_ahead(planes[2] + first), order);
  const __m256i d = _mm256_permutevar8x32_epi32(load_ahead(planes[3] + first), order);
  const __m256i front_ab = _mm256_unpacklo_epi8(a, b), back_ab = _mm256_unpackhi_epi8(a, b);
  const __m256i front_cd = _mm256_unpacklo_epi8(c, d), back_cd = _mm256_unpackhi_epi8(c, d);
  store_words(numbers, _mm256_unpacklo_epi16(front_ab, front_cd), rotate);
  store_words(numbers + 32, _mm256_unpackhi_epi16(front_ab, front_cd), rotate);
  store_words(numbers + 64, _mm256_unpacklo_epi16(back_ab, back_cd), rotate);
  store_words(numbers + 96, _mm256_unpackhi_epi16(back_ab, back_cd), rotate);
}

CKPT_AVX2 void split_all(PlaneLayout layout, const std::byte* numbers, std::size_t count, std::byte* planes) {
  for (std::size_t done = 0; done + 32 <= count; done += 32) {
    if (layout.width == 2) split_2(numbers + 2 * done, layout.rotate, planes + done, count);
    if (layout.width == 4) split_4(numbers + 4 * done, layout.rotate, planes + done, count);
  }
}

CKPT_AVX2 void join_all(PlaneLayout layout, const std::byte* const* planes, std::size_t count,
                        std::byte* numbers) {
  for (std::size_t done = 0; done + 32 <= count; done += 32) {
    if (layout.width == 2) join_2(planes, done, layout.rotate, numbers + 2 * done);
    if (layout.width == 4) join_4(planes, done, layout.rotate, numbers + 4 * done);
  }
}

bool has_kernels(PlaneLayout layout) {
  return (layout.width == 2 || layout.width == 4) && usable_instructions() >= Instructions::avx2;
}

}  // namespace

std::size_t split_with_avx2(PlaneLayout layout, const std::byte* numbers, std::size_t count,
                            std::byte* planes) {
  if (!has_kernels(layout)) return 0;
  split_all(layout, numbers, count, planes);
  return count / 32 * 32;
}

std::size_t join_with_avx2(PlaneLayout layout, const std::byte* const* planes, std::size_t count,
                           std::byte* numbers) {
  if (!has_kernels(layout)) return 0;
  join_all(layout, planes, count, numbers);
  return count / 32 * 32;
}

}  // namespace ckpt::internal
