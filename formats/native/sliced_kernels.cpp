#include "formats/native/sliced_kernels.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "formats/simd.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace ckpt::internal::sliced {
namespace {

// These are the compiler's own vector types, so that the same source works on x86-64 and Arm.
using Vector = Byte __attribute__((vector_size(16)));
using Halves = std::uint64_t __attribute__((vector_size(16)));
using Shuffles = std::array<std::array<Byte, 16>, 256>;  // one shuffle for each pattern of 8 bits

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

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
constexpr Shuffles make_shuffles(bool to_children) {
  Shuffles shuffles{};
  for (std::size_t bits = 0; bits < shuffles.size(); ++bits) {
    std::array<Byte, 2> next{0, 8};
    for (Byte place = 0; place < 8; ++place) {
      const Byte in_child = next[bits >> place & 1]++;
      shuffles[bits][to_children ? in_child : place] = to_children ? place : in_child;
    }
  }
  return shuffles;
}

alignas(16) constexpr Shuffles to_children = make_shuffles(true);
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
  constexpr std::uint64_t ones = 0x0101010101010101;
  return static_cast<Byte>(((ranks + ones * (128U - first_right)) & ones << 7) * 0x0002040810204081 >> 56);
}

std::size_t partition(const Byte* ranks, std::size_t groups, Byte first_right, Byte* bits, Byte* left,
                      Byte* right) {
  std::size_t rights = 0;
#pragma GCC unroll 4
  for (std::size_t group = 0; group < groups; ++group) {
    const auto eight = load<std::uint64_t>(ranks + 8 * group);
    const Byte sides = bits[group] = bits_of(eight, first_right);
    const auto parts = std::bit_cast<Halves>(
        shuffled(std::bit_cast<Vector>(Halves{eight, 0}), load<Vector>(&to_children[sides])));
    store<std::uint64_t>(left + 8 * group - rights, parts[0]);
    store<std::uint64_t>(right + rights, parts[1]);
    rights += static_cast<std::size_t>(std::popcount(unsigned{sides}));
  }
  return rights;
}

void merge(const Byte* bits, std::size_t groups, const Byte* left, const Byte* right, Byte* out) {
  std::size_t rights = 0;
#pragma GCC unroll 4
  for (std::size_t group = 0; group < groups; ++group) {
    const Byte sides = bits[group];
    const Halves parts{load<std::uint64_t>(left + 8 * group - rights), load<std::uint64_t>(right + rights)};
    store<std::uint64_t>(
        out + 8 * group,
        std::bit_cast<Halves>(shuffled(std::bit_cast<Vector>(parts), load<Vector>(&to_parent[sides])))[0]);
    rights += static_cast<std::size_t>(std::popcount(unsigned{sides}));
  }
}

std::size_t count_ones(const Byte* bits, std::size_t size) {
  int ones = 0;
  std::size_t done = 0;
  for (; done + 8 <= size; done += 8) ones += std::popcount(load<std::uint64_t>(bits + done));
  for (; done < size; ++done) ones += std::popcount(bits[done]);
  return static_cast<std::size_t>(ones);
}

template <auto Kernel, typename... Args>
auto dispatched(Args... args) {
  return vectorized([=] { return Kernel(args...); });
}

#ifdef __x86_64__
// With AVX-512 VBMI2, two instructions move 64 bytes through a node. The last few groups go to the portable
// kernels, so that `bits` is never accessed past its end.
#define CKPT_VBMI2 __attribute__((target("avx512f,avx512bw,avx512vbmi2,popcnt")))

CKPT_VBMI2 std::size_t partition_by_64(const Byte* ranks, std::size_t groups, Byte first_right, Byte* bits,
                                       Byte* left, Byte* right) {
  std::size_t rights = 0, group = 0;
  for (; group + 8 <= groups; group += 8) {
    const __m512i all = _mm512_loadu_si512(ranks + 8 * group);
    const std::uint64_t sides = _mm512_cmpge_epu8_mask(all, _mm512_set1_epi8(static_cast<char>(first_right)));
    store(bits + group, sides);
    _mm512_storeu_si512(left + 8 * group - rights, _mm512_mask_compress_epi8(all, ~sides, all));
    _mm512_storeu_si512(right + rights, _mm512_mask_compress_epi8(all, sides, all));
    rights += static_cast<std::size_t>(std::popcount(sides));
  }
  return rights + dispatched<partition>(ranks + 8 * group, groups - group, first_right, bits + group,
                                        left + 8 * group - rights, right + rights);
}

CKPT_VBMI2 void merge_by_64(const Byte* bits, std::size_t groups, const Byte* left, const Byte* right,
                            Byte* out) {
  std::size_t rights = 0, group = 0;
  for (; group + 8 <= groups; group += 8) {
    const auto sides = load<std::uint64_t>(bits + group);
    const __m512i lefts = _mm512_loadu_si512(left + 8 * group - rights);
    _mm512_storeu_si512(out + 8 * group,
                        _mm512_mask_expand_epi8(_mm512_mask_expand_epi8(lefts, ~sides, lefts), sides,
                                                _mm512_loadu_si512(right + rights)));
    rights += static_cast<std::size_t>(std::popcount(sides));
  }
  dispatched<merge>(bits + group, groups - group, left + 8 * group - rights, right + rights, out + 8 * group);
}
#undef CKPT_VBMI2
#endif

}  // namespace

const std::vector<Kernels>& usable_kernels() {
  // The list is never freed, because a save may still be running while the program exits.
  static const auto* const usable = [] {
    auto* all = new std::vector<Kernels>{
        {dispatched<look_up>, dispatched<partition>, dispatched<merge>, dispatched<count_ones>}};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512bw"))
      all->push_back({dispatched<look_up>, partition_by_64, merge_by_64, dispatched<count_ones>});
#endif
    return all;
  }();
  return *usable;
}

}  // namespace ckpt::internal::sliced
