#pragma once

#include <array>
#include <optional>
#include <vector>

#include "formats/native/hash.hpp"
#include "formats/native/sliced_kernels.hpp"

// The sliced code is a Huffman code that is stored node by node instead of symbol by symbol: each inner node
// has one bit for every byte that passes through it. One SIMD shuffle then moves many bytes through a node,
// whereas zstd's coder handles them one at a time. It suits planes of exponents, which hold a few
// neighbouring values.
namespace ckpt::internal {

using Histogram = std::array<std::uint32_t, 256>;

inline bool is_sliced(ByteSpan stored) { return !stored.empty() && stored[0] == std::byte{0}; }

namespace sliced {

// The block size is part of the format. It is small enough for a block's lists to stay in the L1 cache.
inline constexpr std::size_t block_bytes = 8192;
inline constexpr std::size_t max_leaves = 32;

enum class NodeKind : Byte { inner, value, literals };

struct Node {
  NodeKind kind = NodeKind::inner;
  // For an inner node, the encoder stores here the rank of the first leaf under the right child.
  Byte value = 0;
  Byte left = 0;
  Byte right = 0;
};

struct Tree {
  std::array<Node, 2 * max_leaves - 1> nodes{};
  Byte size = 0;
};

// Room for one list of a block's bytes, and for two lists at each level of the tree. Usually only its start
// is touched, so it should be left uninitialized. Each thread needs its own.
using Scratch = std::array<Byte, 2 * max_leaves*(block_bytes + slack)>;

// Returns the encoded size. Returns nullopt if `sample` shows that the plane does not suit this code, or if
// `out` is too small. It may overwrite the `slack` bytes after `out`.
std::optional<std::size_t> encode(ByteSpan plane, const Histogram& sample, std::span<std::byte> out,
                                  Scratch& scratch);

// Decodes one plane, block by block. Its methods return false if the stored bytes are malformed.
class Decoder {
 public:
  bool start(ByteSpan stored);

  // Fills the next block, and may overwrite the `slack` bytes after it.
  bool read_block(std::span<std::byte> block, Scratch& scratch);
  bool is_at_end() const { return rest_.empty(); }

 private:
  bool read_tree();
  std::optional<Child> read_node(const Node& node, std::size_t count, Byte* out, Byte* scratch);
  const Byte* take(std::size_t size);

  const Kernels* kernels_ = nullptr;
  ByteSpan rest_;
  Tree tree_;
};

}  // namespace sliced
}  // namespace ckpt::internal
