#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

// The inner loops of the sliced code. A node's lists are short and vary in length, so a loop for their last
// few bytes would cost a mispredicted branch each time. Instead, each kernel may read and write up to `slack`
// bytes past the end of a list or of the bits.
namespace ckpt::internal::sliced {

using Byte = std::uint8_t;
inline constexpr std::size_t slack = 128;

inline constexpr std::uint64_t every_byte = 0x0101010101010101;  // Multiplying by it repeats a byte.

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// The bytes that pass through a node's child. Half of the children are leaves, whose bytes all have one
// value. Those have no list.
struct Child {
  const Byte* list = nullptr;
  Byte value = 0;
};

struct Kernels {
  // Translates each value through `table`. Its first 31 entries are for the values from `lowest` on, and its
  // last entry is for all other values. It does not read past the end of `values`.
  void (*look_up)(const Byte* values, std::size_t count, Byte lowest, const Byte* table, Byte* out);

  // Splits leaf ranks between a node's children, and writes one bit for each. A rank of `first_right` or more
  // gets a 1 and goes to `right`; the result is the number of those. A child whose list is null gets nothing.
  // All ranks must be under 128, and 64 zeros must follow them.
  std::size_t (*partition)(const Byte* ranks, std::size_t count, Byte first_right, Byte* bits, Byte* left,
                           Byte* right);

  // Reverses partition(): each bit takes the next byte from `left` if it is 0, and from `right` if it is 1.
  void (*merge)(const Byte* bits, std::size_t count, Child left, Child right, Byte* out);
};

std::size_t count_ones(const Byte* bits, std::size_t count);

// Returns the kernels for usable_instructions().
const Kernels& usable_kernels();

extern const Kernels portable_kernels;
#ifdef __x86_64__
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;
#endif

// One shuffle for each pattern of 8 bits. It moves the eight bytes of the left child to position 0, and those
// of the right child to position 8.
using Shuffles = std::array<std::array<Byte, 16>, 256>;
extern const Shuffles to_children;

}  // namespace ckpt::internal::sliced
