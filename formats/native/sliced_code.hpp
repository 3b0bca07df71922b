#pragma once

#include <array>
#include <optional>

#include "formats/native/hash.hpp"
#include "formats/native/sliced_kernels.hpp"

// The sliced code is a Huffman code that is stored node by node instead of symbol by symbol: each inner node
// has one bit for every byte that passes through it. One SIMD shuffle then moves many bytes through a node,
// whereas zstd's coder handles them one at a time. It suits planes of exponents, which hold a few
// neighbouring values.
namespace ckpt::internal {

using Histogram = std::array<std::uint32_t, 256>;

inline bool is_sliced(ByteSpan stored) { return !stored.empty() && stored[0] == std::byte{0}; }

// Encodes and decodes planes in the sliced code. It owns scratch memory, so each thread needs its own.
class SlicedCoder {
 public:
  explicit SlicedCoder(const sliced::Kernels& kernels = sliced::usable_kernels().back())
      : kernels_(kernels) {}

  // Returns the encoded size. Returns nullopt if `sample` shows that the plane does not suit this code, or if
  // `out` is too small.
  std::optional<std::size_t> encode(ByteSpan plane, const Histogram& sample, std::span<std::byte> out);

  // Fills `plane`, and may overwrite the 8 bytes after it. Returns false if `stored` is malformed.
  bool decode(ByteSpan stored, std::span<std::byte> plane);

 private:
  sliced::Byte* scratch_for(std::size_t plane_bytes);

  sliced::Kernels kernels_;
  std::vector<sliced::Byte> scratch_;
};

}  // namespace ckpt::internal
