#include "formats/tree/cast.hpp"

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "formats/tree/numbers.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint32_t float_infinity = 0x7f800000;

std::uint32_t round_off(std::uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// This function and the next take the bits of a float32 whose sign bit is cleared.
std::uint32_t bfloat16_magnitude(std::uint32_t bits) {
  return bits > float_infinity ? 0x7fc0 : round_off(bits, 16);
}

std::uint32_t float16_magnitude(std::uint32_t bits) {
  constexpr std::uint32_t too_large = 0x47800000, smallest_normal = 0x38800000, rebias = 112U << 23;
  if (bits >= too_large) return bits > float_infinity ? 0x7e00 : 0x7c00;
  if (bits >= smallest_normal) return round_off(bits - rebias, 13);
  return static_cast<std::uint32_t>(std::nearbyint(std::bit_cast<float>(bits) * 0x1p24F));
}

double read_float(DType dtype, const std::byte* bytes) {
  if (dtype != DType::float32) return read_number(dtype, bytes);
  float number = 0;
  std::memcpy(&number, bytes, sizeof(number));
  return number;
}

// Returns whether what it wrote is infinite.
bool write_float(DType dtype, double number, std::byte* target) {
  if (dtype == DType::float64) {
    std::memcpy(target, &number, 8);
    return std::isinf(number);
  }
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(number));
  const std::uint32_t magnitude = bits & 0x7fffffff;
  if (dtype == DType::float32) {
    std::memcpy(target, &bits, 4);
    return magnitude == float_infinity;
  }
  const std::uint32_t narrow =
      dtype == DType::float16 ? float16_magnitude(magnitude) : bfloat16_magnitude(magnitude);
  const auto result = static_cast<std::uint16_t>(narrow | (bits >> 16 & 0x8000));
  std::memcpy(target, &result, 2);
  return narrow == (dtype == DType::float16 ? 0x7c00 : 0x7f80);
}

}  // namespace

bool can_cast(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32 ||
         dtype == DType::float64;
}

bool cast_floats(DType from, std::span<const std::byte> source, DType to, std::byte* target) {
  const std::size_t from_size = size_of(from), to_size = size_of(to);
  bool all_fit = true;
  for (std::size_t offset = 0; offset < source.size(); offset += from_size, target += to_size) {
    const double number = read_float(from, source.data() + offset);
    if (write_float(to, number, target) && !std::isinf(number)) all_fit = false;
  }
  return all_fit;
}

}  // namespace ckpt::internal
