#include "formats/native/sliced_kernels.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "formats/simd.hpp"

namespace ckpt::internal::sliced {
namespace {

// These are the compiler's own vector types, so that the same source works on x86-64 and Arm.
using Vector = Byte __attribute__((vector_size(16)));
using Halves = std::uint64_t __attribute__((vector_size(16)));

template <typename T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

Vector shuffled(Vector bytes, Vector places) {
#ifdef __clang__
  return __builtin_shufflevector(bytes, places);
#else
  return __builtin_shuffle(bytes, places);
#endif
}

// Builds the shuffles that distribute eight bytes to a node's children, or that merge them back. On the
// children's side, the left child's bytes start at position 0 and the right child's at position 8.
constexpr Shuffles make_shuffles(bool is_to_children) {
  Shuffles shuffles{};
  for (std::size_t bits = 0; bits < shuffles.size(); ++bits) {
    std::array<Byte, 2> next{0, 8};
    for (Byte place = 0; place < 8; ++place) {
      const Byte in_child = next[bits >> place & 1]++;
      shuffles[bits][is_to_children ? in_child : place] = is_to_children ? place : in_child;
    }
  }
  return shuffles;
}

alignas(16) constexpr Shuffles to_parent = make_shuffles(false);

void look_up(const Byte* values, std::size_t count, Byte lowest, const Byte* table, Byte* out) {
  const auto low = load<Vector>(table), high = load<Vector>(table + 16);
  const Vector last = Vector{} + 31;
  std::size_t done = 0;
  for (; done + 16 <= count; done += 16) {
    Vector places = load<Vector>(values + done) - lowest;
    places = places < last ? places : last;
    store(out + done, places < 16 ? shuffled(low, places) : shuffled(high, places));
  }
  for (; done < count; ++done)
    out[done] = table[std::min(static_cast<Byte>(values[done] - lowest), Byte{31})];
}

// Returns one bit for each of the eight ranks in `ranks`: 1 if the rank is at least `first_right`.
Byte bits_of(std::uint64_t ranks, Byte first_right) {
  return static_cast<Byte>(
      ((ranks + every_byte * (128U - first_right)) & every_byte << 7) * 0x0002040810204081 >> 56);
}

std::size_t partition(const Byte* ranks, std::size_t count, Byte first_right, Byte* bits, Byte* left,
                      Byte* right) {
  std::size_t rights = 0;
#pragma GCC unroll 4
  for (std::size_t group = 0; 8 * group < count; ++group) {
    const auto eight = load<std::uint64_t>(ranks + 8 * group);
    const Byte sides = bits[group] = bits_of(eight, first_right);
    const auto parts = std::bit_cast<Halves>(
        shuffled(std::bit_cast<Vector>(Halves{eight, 0}), load<Vector>(&to_children[sides])));
    if (left) store<std::uint64_t>(left + 8 * group - rights, parts[0]);
    if (right) store<std::uint64_t>(right + rights, parts[1]);
    rights += static_cast<std::size_t>(std::popcount(unsigned{sides}));
  }
  return rights;
}

std::uint64_t eight_of(Child child, std::size_t first) {
  return child.list ? load<std::uint64_t>(child.list + first) : child.value * every_byte;
}

void merge(const Byte* bits, std::size_t count, Child left, Child right, Byte* out) {
  std::size_t rights = 0;
#pragma GCC unroll 4
  for (std::size_t group = 0; 8 * group < count; ++group) {
    const Byte sides = bits[group];
    const Halves parts{eight_of(left, 8 * group - rights), eight_of(right, rights)};
    store<std::uint64_t>(
        out + 8 * group,
        std::bit_cast<Halves>(shuffled(std::bit_cast<Vector>(parts), load<Vector>(&to_parent[sides])))[0]);
    rights += static_cast<std::size_t>(std::popcount(unsigned{sides}));
  }
}

}  // namespace

alignas(16) const Shuffles to_children = make_shuffles(true);

const Kernels portable_kernels{look_up, partition, merge};

std::size_t count_ones(const Byte* bits, std::size_t count) {
  return vectorized([=] {
    const std::uint64_t last =
        load<std::uint64_t>(bits + count / 64 * 8) & ((std::uint64_t{1} << count % 64) - 1);
    int found = std::popcount(last);
    for (std::size_t word = 0; word < count / 64; ++word)
      found += std::popcount(load<std::uint64_t>(bits + 8 * word));
    return static_cast<std::size_t>(found);
  });
}

const Kernels& usable_kernels() {
#ifdef __x86_64__
  if (usable_instructions() == Instructions::avx512) return avx512_kernels;
  if (usable_instructions() == Instructions::avx2) return avx2_kernels;
#endif
  return portable_kernels;
}

}  // namespace ckpt::internal::sliced
