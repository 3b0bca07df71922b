#pragma once

#include <cstddef>

namespace ckpt::internal {

// Says how numbers are split into byte planes. Plane i holds byte i of every number.
struct PlaneLayout {
  std::size_t width = 1;  // bytes per number: 1, 2, 4 or 8
  bool rotate = false;    // first rotate each number left by one bit, to put the exponent in one byte
};

// Splits `count` numbers into planes, which it writes one after another.
void split_planes(PlaneLayout layout, const std::byte* numbers, std::size_t count, std::byte* planes);

// Reverses split_planes(). It takes one pointer per plane, so the planes need not be adjacent.
void join_planes(PlaneLayout layout, const std::byte* const* planes, std::size_t count, std::byte* numbers);

}  // namespace ckpt::internal
