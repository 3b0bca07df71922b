#pragma once

#include <cstddef>
#include <span>

#include "ckpt/dtype.hpp"

// These functions interpret a tensor's bytes as numbers.
namespace ckpt::internal {

bool contains_nan(DType dtype, std::span<const std::byte> bytes);

// Returns false for the packed and bit types, which do not hold one number per element.
bool is_numeric(DType dtype);

// Returns the size of one number, in bytes. A complex element consists of two numbers.
std::size_t number_width(DType dtype);

// Returns the number at `bytes`. The type must be numeric.
double read_number(DType dtype, const std::byte* bytes);

}  // namespace ckpt::internal
