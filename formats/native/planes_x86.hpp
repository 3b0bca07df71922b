#pragma once

#include "formats/native/planes.hpp"

namespace ckpt::internal {

// These do the work of split_planes() and join_planes() for as many leading numbers as they can, and return
// how many. That is none unless AVX2 is usable and the numbers have 2 or 4 bytes.
std::size_t split_with_avx2(PlaneLayout layout, const std::byte* numbers, std::size_t count,
                            std::byte* planes);
std::size_t join_with_avx2(PlaneLayout layout, const std::byte* const* planes, std::size_t count,
                           std::byte* numbers);

}  // namespace ckpt::internal
