#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

// The sliced code's inner loops. Each may read and write up to `slack` bytes past the end of a list.
namespace ckpt::internal::sliced {

using Byte = std::uint8_t;
inline constexpr std::size_t slack = 64;

struct Kernels {
  // `table` is for the 31 values from `lowest` on, and its last entry for all others.
  void (*look_up)(const Byte* values, std::size_t count, Byte lowest, const Byte* table, Byte* out);

  // Ranks from `first_right` on get a 1 and go right; returns how many. All are under 128, and zeros follow.
  std::size_t (*partition)(const Byte* ranks, std::size_t bit_bytes, Byte first_right, Byte* bits, Byte* left,
                           Byte* right);

  void (*merge)(const Byte* bits, std::size_t bit_bytes, const Byte* left, const Byte* right, Byte* out);
  std::size_t (*count_ones)(const Byte* bits, std::size_t bit_bytes);
};

// All that this processor can run, the fastest last.
const std::vector<Kernels>& usable_kernels();

}  // namespace ckpt::internal::sliced
