#include "formats/native/planes.hpp"

#include <array>
#include <cstdint>
#include <cstring>

#include "formats/native/planes_x86.hpp"
#include "formats/simd.hpp"

namespace ckpt::internal {
namespace {

template <typename Word, bool Rotate>
void split(const std::byte* __restrict numbers, std::size_t first, std::size_t count,
           std::byte* __restrict planes) {
  for (std::size_t i = first; i < count; ++i) {
    Word word = 0;
    std::memcpy(&word, numbers + i * sizeof(Word), sizeof(Word));
    if (Rotate) word = static_cast<Word>(word << 1 | word >> (8 * sizeof(Word) - 1));
    for (std::size_t plane = 0; plane < sizeof(Word); ++plane) {
      planes[plane * count + i] = static_cast<std::byte>(word >> (8 * plane));
    }
  }
}

template <typename Word, bool Rotate>
void join(const std::byte* const* planes, std::size_t first, std::size_t count,
          std::byte* __restrict numbers) {
  std::array<const std::byte*, sizeof(Word)> from{};
  for (std::size_t plane = 0; plane < sizeof(Word); ++plane) from[plane] = planes[plane];
  for (std::size_t i = first; i < count; ++i) {
    Word word = 0;
    for (std::size_t plane = 0; plane < sizeof(Word); ++plane) {
      word |= static_cast<Word>(static_cast<Word>(from[plane][i]) << (8 * plane));
    }
    if (Rotate) word = static_cast<Word>(word >> 1 | word << (8 * sizeof(Word) - 1));
    std::memcpy(numbers + i * sizeof(Word), &word, sizeof(Word));
  }
}

// Turns the layout into template arguments, so that each loop is simple enough to be vectorized.
template <typename Action>
void with_layout(PlaneLayout layout, Action action) {
  const auto with_word = [&]<typename Word>(Word) {
    if (layout.rotate) {
      action.template operator()<Word, true>();
    } else {
      action.template operator()<Word, false>();
    }
  };
  if (layout.width == 1) with_word(std::uint8_t{});
  if (layout.width == 2) with_word(std::uint16_t{});
  if (layout.width == 4) with_word(std::uint32_t{});
  if (layout.width == 8) with_word(std::uint64_t{});
}

}  // namespace

void split_planes(PlaneLayout layout, const std::byte* numbers, std::size_t count, std::byte* planes) {
  std::size_t done = 0;
#ifdef __x86_64__
  done = split_with_avx2(layout, numbers, count, planes);
#endif
  with_layout(layout, [=]<typename Word, bool Rotate>() {
    vectorized([=] { split<Word, Rotate>(numbers, done, count, planes); });
  });
}

void join_planes(PlaneLayout layout, const std::byte* const* planes, std::size_t count, std::byte* numbers) {
  std::size_t done = 0;
#ifdef __x86_64__
  done = join_with_avx2(layout, planes, count, numbers);
  if (done == count) return;
#endif
  with_layout(layout, [=]<typename Word, bool Rotate>() {
    vectorized([=] { join<Word, Rotate>(planes, done, count, numbers); });
  });
}

}  // namespace ckpt::internal
