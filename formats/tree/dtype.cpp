#include <array>

#include "formats/tree/dtype_traits.hpp"

namespace ckpt {
namespace internal {
namespace {

using enum NumberKind;

// The rows must be in the order of the DType enum, which indexes them.
constexpr std::array<DTypeTraits, dtype_count> table{{
    {"bool", 1, 1, unsigned_integer},
    {"uint8", 1, 1, unsigned_integer},
    {"uint16", 2, 2, unsigned_integer},
    {"uint32", 4, 4, unsigned_integer},
    {"uint64", 8, 8, unsigned_integer},
    {"int8", 1, 1, signed_integer},
    {"int16", 2, 2, signed_integer},
    {"int32", 4, 4, signed_integer},
    {"int64", 8, 8, signed_integer},
    {"float16", 2, 2, floating, 10, NanRule::ieee},
    {"bfloat16", 2, 2, floating, 7, NanRule::ieee},
    {"float32", 4, 4, floating, 23, NanRule::ieee},
    {"float64", 8, 8, floating, 52, NanRule::ieee},
    {"complex32", 4, 2, floating, 10, NanRule::ieee},
    {"bcomplex32", 4, 2, floating, 7, NanRule::ieee},
    {"complex64", 8, 4, floating, 23, NanRule::ieee},
    {"complex128", 16, 8, floating, 52, NanRule::ieee},
    {"float8_e5m2", 1, 1, floating, 2, NanRule::ieee},
    {"float8_e4m3fn", 1, 1, floating, 3, NanRule::all_ones},
    {"float8_e5m2fnuz", 1, 1, floating, 2, NanRule::negative_zero},
    {"float8_e4m3fnuz", 1, 1, floating, 3, NanRule::negative_zero},
    {"float8_e8m0fnu", 1, 1, floating, 0, NanRule::all_ones},
    {"float4_e2m1fn_x2", 1, 1},
    {"qint8", 1, 1, signed_integer},
    {"quint8", 1, 1, unsigned_integer},
    {"qint32", 4, 4, signed_integer},
    {"quint4x2", 1, 1},
    {"quint2x4", 1, 1},
    {"bits1x8", 1, 1},
    {"bits2x4", 1, 1},
    {"bits4x2", 1, 1},
    {"bits8", 1, 1},
    {"bits16", 2, 2},
    {"uint1", 1, 1},
    {"uint2", 1, 1},
    {"uint3", 1, 1},
    {"uint4", 1, 1},
    {"uint5", 1, 1},
    {"uint6", 1, 1},
    {"uint7", 1, 1},
    {"int1", 1, 1},
    {"int2", 1, 1},
    {"int3", 1, 1},
    {"int4", 1, 1},
    {"int5", 1, 1},
    {"int6", 1, 1},
    {"int7", 1, 1},
}};

}  // namespace

const DTypeTraits& traits_of(DType dtype) { return table.at(static_cast<std::size_t>(dtype)); }

}  // namespace internal

std::string_view name_of(DType dtype) { return internal::traits_of(dtype).name; }

std::size_t size_of(DType dtype) { return internal::traits_of(dtype).size; }

std::optional<DType> dtype_named(std::string_view name) {
  for (int number = 0; number < internal::dtype_count; ++number) {
    if (name_of(static_cast<DType>(number)) == name) return static_cast<DType>(number);
  }
  return std::nullopt;
}

}  // namespace ckpt
