#pragma once

#include <cstddef>
#include <span>

#include "ckpt/dtype.hpp"

// Reading tensor bytes as numbers.
namespace ckpt::internal {

bool contains_nan(DType dtype, std::span<const std::byte> bytes);

// False for packed and bit types, whose bytes are not one number each.
bool is_numeric(DType dtype);

// Bytes per number. A complex element is two numbers.
std::size_t number_width(DType dtype);

// The number at `bytes`, for a numeric type.
double read_number(DType dtype, const std::byte* bytes);

}  // namespace ckpt::internal
