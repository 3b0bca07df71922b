#pragma once

#include <cstddef>
#include <span>

#include "ckpt/dtype.hpp"

namespace ckpt::internal {

// Returns true for the types that cast_floats() converts: float16, bfloat16, float32 and float64.
bool can_cast(DType dtype);

// Converts floats, rounding to the nearest value with ties to even. As in PyTorch, float64 is rounded to
// float32 first. Returns false if a finite number became infinite.
bool cast_floats(DType from, std::span<const std::byte> source, DType to, std::byte* target);

}  // namespace ckpt::internal
