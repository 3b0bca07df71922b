#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

// The inner loops of the sliced code. Each may read and write up to `slack` bytes past the end of a list.
namespace ckpt::internal::sliced {

using Byte = std::uint8_t;
inline constexpr std::size_t slack = 64;

struct Kernels {
  // Translates each value through `table`. Its first 31 entries are for the values from `lowest` on, and its
  // last entry is for all other values.
  void (*look_up)(const Byte* values, std::size_t count, Byte lowest, const Byte* table, Byte* out);

  // Splits leaf ranks between a node's children, and writes one bit for each. A rank of `first_right` or more
  // gets a 1 and goes to `right`; the result is the number of those. All ranks must be under 128, and the
  // list must be padded with zeros to a multiple of 8.
  std::size_t (*partition)(const Byte* ranks, std::size_t bit_bytes, Byte first_right, Byte* bits, Byte* left,
                           Byte* right);

  // Reverses partition(): each bit takes the next byte from `left` if it is 0, and from `right` if it is 1.
  void (*merge)(const Byte* bits, std::size_t bit_bytes, const Byte* left, const Byte* right, Byte* out);
  std::size_t (*count_ones)(const Byte* bits, std::size_t bit_bytes);
};

// Returns every set of kernels that this processor can run, with the fastest last.
const std::vector<Kernels>& usable_kernels();

}  // namespace ckpt::internal::sliced
