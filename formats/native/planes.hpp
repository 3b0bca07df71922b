#pragma once

#include <cstddef>

namespace ckpt::internal {

// How numbers are spread over byte planes: plane i holds byte i of every number.
struct PlaneLayout {
  std::size_t width = 1;  // 1, 2, 4 or 8
  bool rotate = false;    // left by one bit, which moves the sign out of the exponent's byte
};

// `count` numbers; the planes lie one after another.
void split_planes(PlaneLayout layout, const std::byte* numbers, std::size_t count, std::byte* planes);

// Each plane may lie anywhere.
void join_planes(PlaneLayout layout, const std::byte* const* planes, std::size_t count, std::byte* numbers);

}  // namespace ckpt::internal
