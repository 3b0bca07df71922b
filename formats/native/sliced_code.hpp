#pragma once

#include <array>
#include <optional>

#include "formats/native/hash.hpp"
#include "formats/native/sliced_kernels.hpp"

// A Huffman code that is stored node by node, not symbol by symbol: each inner node has one bit for every
// byte that passes it. Many bytes then go through a node in one shuffle, where zstd's coder takes them one at
// a time. It serves planes of exponents, which hold a few neighbouring values.
namespace ckpt::internal {

using Histogram = std::array<std::uint32_t, 256>;

inline bool is_sliced(ByteSpan stored) { return !stored.empty() && stored[0] == std::byte{0}; }

// One per thread.
class SlicedCoder {
 public:
  explicit SlicedCoder(const sliced::Kernels& kernels = sliced::usable_kernels().back())
      : kernels_(kernels) {}

  // Returns the size. Nothing if `sample` is not of the kind that this serves, or if `out` is too small.
  std::optional<std::size_t> encode(ByteSpan plane, const Histogram& sample, std::span<std::byte> out);

  // Fills `plane`, and may overwrite the 8 bytes after it. False if `stored` is malformed.
  bool decode(ByteSpan stored, std::span<std::byte> plane);

 private:
  sliced::Byte* scratch_for(std::size_t plane_bytes);

  sliced::Kernels kernels_;
  std::vector<sliced::Byte> scratch_;
};

}  // namespace ckpt::internal
