#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace ckpt {

// The element type of a tensor. These are PyTorch's types, under PyTorch's names. Files store a type by its
// name, never by its number in this enum.
// clang-format off
enum class DType : std::uint8_t {
  boolean,
  uint8, uint16, uint32, uint64,
  int8, int16, int32, int64,
  float16, bfloat16, float32, float64,
  complex32, bcomplex32, complex64, complex128,
  float8_e5m2, float8_e4m3fn, float8_e5m2fnuz, float8_e4m3fnuz, float8_e8m0fnu, float4_e2m1fn_x2,
  qint8, quint8, qint32, quint4x2, quint2x4,
  bits1x8, bits2x4, bits4x2, bits8, bits16,
  uint1, uint2, uint3, uint4, uint5, uint6, uint7,
  int1, int2, int3, int4, int5, int6, int7,
};
// clang-format on

// These convert between a type and its name, such as "float32". An unknown name gives nullopt.
std::string_view name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

// Returns the size of one element, in bytes.
std::size_t size_of(DType dtype);

}  // namespace ckpt
