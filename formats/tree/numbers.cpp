#include "formats/tree/numbers.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "formats/simd.hpp"
#include "formats/tree/dtype_traits.hpp"

namespace ckpt::internal {
namespace {

static_assert(std::endian::native == std::endian::little, "tensor bytes are stored as they lie in memory");

// Without the sign bit, the bit patterns of floats sort by magnitude, with NaN at the top. An integer maximum
// therefore finds a NaN.
template <typename Word>
Word largest_magnitude(std::span<const std::byte> bytes, Word mask) {
  Word largest = 0;
  for (std::size_t position = 0; position < bytes.size() / sizeof(Word); ++position) {
    Word word = 0;
    std::memcpy(&word, bytes.data() + position * sizeof(Word), sizeof(Word));
    largest = std::max<Word>(largest, word & mask);
  }
  return largest;
}

std::uint64_t largest_magnitude(std::span<const std::byte> bytes, int width, std::uint64_t mask) {
  if (width == 1) return largest_magnitude(bytes, static_cast<std::uint8_t>(mask));
  if (width == 2) return largest_magnitude(bytes, static_cast<std::uint16_t>(mask));
  if (width == 4) return largest_magnitude(bytes, static_cast<std::uint32_t>(mask));
  return largest_magnitude(bytes, mask);
}

// float8_e8m0fnu, the only type without a mantissa, has no sign either.
std::uint64_t magnitude_mask(const DTypeTraits& traits) {
  return traits.mantissa_bits == 0 ? 0xFF : ~std::uint64_t{0} >> (65 - 8 * traits.width);
}

std::uint64_t infinity_bits(const DTypeTraits& traits) {
  return magnitude_mask(traits) >> traits.mantissa_bits << traits.mantissa_bits;
}

double read_small_float(DType dtype, const std::byte* bytes, std::uint64_t bits) {
  const DTypeTraits& traits = traits_of(dtype);
  if (contains_nan(dtype, {bytes, traits.width})) return std::numeric_limits<double>::quiet_NaN();
  if (traits.mantissa_bits == 0) return std::ldexp(1.0, static_cast<int>(bits) - 127);
  const std::uint64_t magnitude = bits & magnitude_mask(traits);
  const double sign = magnitude == bits ? 1 : -1;
  if (traits.nan == NanRule::ieee && magnitude == infinity_bits(traits)) {
    return sign * std::numeric_limits<double>::infinity();
  }
  const int exponent_bits = 8 * traits.width - 1 - traits.mantissa_bits;
  const int bias = (1 << (exponent_bits - 1)) - (traits.nan == NanRule::negative_zero ? 0 : 1);
  const auto exponent = static_cast<int>(magnitude >> traits.mantissa_bits);
  const std::uint64_t leading_one = std::uint64_t{1} << traits.mantissa_bits;
  const std::uint64_t mantissa = (magnitude & (leading_one - 1)) | (exponent > 0 ? leading_one : 0);
  return sign *
         std::ldexp(static_cast<double>(mantissa), std::max(exponent, 1) - bias - traits.mantissa_bits);
}

}  // namespace

bool contains_nan(DType dtype, std::span<const std::byte> bytes) {
  const DTypeTraits& traits = traits_of(dtype);
  if (traits.nan == NanRule::none) return false;
  if (traits.nan == NanRule::negative_zero) return std::ranges::find(bytes, std::byte{0x80}) != bytes.end();
  const std::uint64_t largest =
      vectorized([&] { return largest_magnitude(bytes, traits.width, magnitude_mask(traits)); });
  return traits.nan == NanRule::ieee ? largest > infinity_bits(traits) : largest == magnitude_mask(traits);
}

bool is_numeric(DType dtype) { return traits_of(dtype).kind != NumberKind::opaque; }

std::size_t number_width(DType dtype) { return traits_of(dtype).width; }

double read_number(DType dtype, const std::byte* bytes) {
  const DTypeTraits& traits = traits_of(dtype);
  std::uint64_t bits = 0;
  std::memcpy(&bits, bytes, traits.width);
  if (traits.kind == NumberKind::signed_integer) {
    const int unused = 64 - 8 * traits.width;
    return static_cast<double>(static_cast<std::int64_t>(bits << unused) >> unused);
  }
  if (traits.kind != NumberKind::floating) return static_cast<double>(bits);
  if (traits.width == 8) return std::bit_cast<double>(bits);
  if (traits.width == 4) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  return read_small_float(dtype, bytes, bits);
}

}  // namespace ckpt::internal
