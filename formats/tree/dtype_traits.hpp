#pragma once

#include <cstdint>
#include <string_view>

#include "ckpt/dtype.hpp"

namespace ckpt::internal {

enum class NumberKind : std::uint8_t { opaque, unsigned_integer, signed_integer, floating };

// Which bit patterns of a float type are NaN.
enum class NanRule : std::uint8_t { none, ieee, all_ones, negative_zero };

struct DTypeTraits {
  std::string_view name;
  std::uint8_t size;
  std::uint8_t width;  // bytes per number, which is half of `size` for complex types
  NumberKind kind = NumberKind::opaque;
  std::uint8_t mantissa_bits = 0;
  NanRule nan = NanRule::none;
};

const DTypeTraits& traits_of(DType dtype);

inline constexpr int dtype_count = static_cast<int>(DType::int7) + 1;

}  // namespace ckpt::internal
