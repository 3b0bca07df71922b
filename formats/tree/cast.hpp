#pragma once

#include <cstddef>
#include <span>

#include "ckpt/dtype.hpp"

namespace ckpt::internal {

// float16, bfloat16, float32 and float64.
bool can_cast(DType dtype);

// Rounds to the nearest, ties to even; float64 goes by way of float32, as in PyTorch. Returns false if a
// finite number became infinite.
bool cast_floats(DType from, std::span<const std::byte> source, DType to, std::byte* target);

}  // namespace ckpt::internal
