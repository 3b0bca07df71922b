#include "formats/native/sliced_code.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace ckpt::internal {
namespace sliced {
namespace {

// The block size is part of the format. It is small enough for a block's scratch lists to stay in the L1
// cache.
constexpr std::size_t block_bytes = 8192;
constexpr std::size_t max_leaves = 32;
constexpr std::size_t window = max_leaves - 1;

enum class NodeKind : Byte { inner, value, literals };

struct Node {
  NodeKind kind = NodeKind::inner;
  // For an inner node, the encoder stores here the rank of the first leaf under the right child.
  Byte value = 0;
  std::size_t left = 0;
  std::size_t right = 0;
};

struct Tree {
  std::array<Node, 2 * max_leaves - 1> nodes{};
  std::size_t size = 0;
};

// Finds the range of `window` consecutive byte values that covers most of the sample, and returns its lowest
// value. Returns nullopt if the values are widely spread or if one value dominates, as in runs of zeros. Such
// planes are left to zstd.
std::optional<Byte> choose_window(const Histogram& sample) {
  const std::uint32_t all = std::accumulate(sample.begin(), sample.end(), 0U);
  std::uint32_t inside = 0, most = 0;
  std::size_t best_end = 0;
  for (std::size_t value = 0; value < sample.size(); ++value) {
    inside += sample[value] - (value >= window ? sample[value - window] : 0);
    if (value + 1 >= window && inside > most) {
      most = inside;
      best_end = value + 1;
    }
  }
  if (all == 0 || most < all - all / 128 || std::ranges::max(sample) > all / 4 * 3) return std::nullopt;
  return static_cast<Byte>(best_end - window);
}

// Builds a tree whose last node is the root. Values that are outside the window or absent from the sample go
// to the leaf of literals.
Tree huffman_tree(const Histogram& sample, Byte lowest) {
  Tree tree;
  std::array<std::pair<std::uint32_t, std::size_t>, max_leaves> heap{};
  auto end = heap.begin();
  const auto push = [&](std::uint32_t weight, Node node) {
    tree.nodes[tree.size] = node;
    *end = {weight, tree.size++};
    std::push_heap(heap.begin(), ++end, std::greater());
  };
  const auto pop = [&] {
    std::pop_heap(heap.begin(), end, std::greater());
    return *--end;
  };
  std::uint32_t others = std::accumulate(sample.begin(), sample.end(), 1U);
  for (std::size_t value = lowest; value < lowest + window; ++value) {
    if (sample[value] > 0) push(sample[value], {NodeKind::value, static_cast<Byte>(value)});
    others -= sample[value];
  }
  push(others, {NodeKind::literals});
  while (end - heap.begin() > 1) {
    const auto left = pop(), right = pop();
    push(left.first + right.first, {NodeKind::inner, 0, left.second, right.second});
  }
  return tree;
}

// Encodes one plane, block by block. The leaves are ranked from left to right, and each byte is replaced by
// the rank of its leaf, so that choosing a node's child takes one comparison.
class Encoder {
 public:
  Encoder(const Kernels& kernels, const Tree& tree, Byte lowest, Byte* out, const Byte* end)
      : kernels_(kernels), tree_(tree), lowest_(lowest), out_(out), end_(end) {
    ranks_.fill(unranked);
    write_tree(tree_.size - 1);
    std::ranges::replace(ranks_, unranked, literal_rank_);
  }

  bool add_block(const Byte* values, std::size_t count, Byte* scratch) {
    values_ = values;
    block_ranks_ = scratch;
    block_end_ = scratch + count;
    kernels_.look_up(values, count, lowest_, ranks_.data(), scratch);
    return write_node(tree_.size - 1, scratch, count, scratch + count + slack);
  }

  const Byte* position() const { return out_; }

 private:
  static constexpr Byte unranked = 255;

  void write_tree(std::size_t index) {
    Node& node = tree_.nodes[index];
    *out_++ = static_cast<Byte>(node.kind);
    if (node.kind == NodeKind::literals) literal_rank_ = leaves_++;
    if (node.kind == NodeKind::value) {
      *out_++ = node.value;
      ranks_[node.value - lowest_] = leaves_++;
    }
    if (node.kind != NodeKind::inner) return;
    write_tree(node.left);
    node.value = leaves_;
    write_tree(node.right);
  }

  bool write_node(std::size_t index, Byte* ranks, std::size_t count, Byte* scratch) {
    const Node& node = tree_.nodes[index];
    if (count == 0 || node.kind == NodeKind::value) return true;
    const std::size_t size = node.kind == NodeKind::literals ? count : (count + 7) / 8;
    if (size > static_cast<std::size_t>(end_ - out_)) return false;
    Byte* const stored = std::exchange(out_, out_ + size);
    if (node.kind == NodeKind::literals) {
      const Byte* found = block_ranks_;
      for (std::size_t next = 0; next < count; ++next, ++found) {
        found = static_cast<const Byte*>(
            std::memchr(found, literal_rank_, static_cast<std::size_t>(block_end_ - found)));
        stored[next] = values_[found - block_ranks_];
      }
      return true;
    }
    Byte *const left = scratch, *const right = left + count + slack;
    std::memset(ranks + count, 0, 8);
    const std::size_t rights = kernels_.partition(ranks, size, node.value, stored, left, right);
    scratch = right + rights + slack;
    return write_node(node.left, left, count - rights, scratch) &&
           write_node(node.right, right, rights, scratch);
  }

  const Kernels& kernels_;
  Tree tree_;
  Byte lowest_;
  Byte* out_;
  const Byte* end_;
  std::array<Byte, max_leaves> ranks_{};
  Byte leaves_ = 0;
  Byte literal_rank_ = 0;
  const Byte* values_ = nullptr;
  const Byte* block_ranks_ = nullptr;
  const Byte* block_end_ = nullptr;
};

class Decoder {
 public:
  Decoder(const Kernels& kernels, ByteSpan stored) : kernels_(kernels), rest_(stored) {}

  // Reads the tree, whose first node is the root. Returns false if it is malformed.
  bool read_tree() {
    const Byte* kind = take(1);
    if (!kind || *kind > static_cast<Byte>(NodeKind::literals) || tree_.size == tree_.nodes.size())
      return false;
    Node& node = tree_.nodes[tree_.size++] = {static_cast<NodeKind>(*kind)};
    if (node.kind == NodeKind::literals) return true;
    if (node.kind == NodeKind::value) {
      const Byte* value = take(1);
      node.value = value ? *value : 0;
      return value != nullptr;
    }
    node.left = tree_.size;
    if (!read_tree()) return false;
    node.right = tree_.size;
    return read_tree();
  }

  bool read_node(std::size_t index, std::size_t count, Byte* out, Byte* scratch) {
    const Node& node = tree_.nodes[index];
    if (count == 0 || node.kind == NodeKind::value) {
      std::memset(out, node.value, count);
      return true;
    }
    const std::size_t size = node.kind == NodeKind::literals ? count : (count + 7) / 8;
    const Byte* stored = take(size);
    if (!stored) return false;
    if (node.kind == NodeKind::literals) {
      std::memcpy(out, stored, count);
      return true;
    }
    if (stored[size - 1] >> (count - 8 * (size - 1)) != 0) return false;
    const std::size_t rights = kernels_.count_ones(stored, size);
    Byte *const left = scratch, *const right = left + count - rights + slack;
    scratch = right + rights + slack;
    if (!read_node(node.left, count - rights, left, scratch) ||
        !read_node(node.right, rights, right, scratch))
      return false;
    kernels_.merge(stored, size, left, right, out);
    return true;
  }

  bool is_at_end() const { return rest_.empty(); }

 private:
  const Byte* take(std::size_t size) {
    return size > rest_.size()
               ? nullptr
               : reinterpret_cast<const Byte*>(std::exchange(rest_, rest_.subspan(size)).data());
  }

  const Kernels& kernels_;
  ByteSpan rest_;
  Tree tree_;
};

}  // namespace
}  // namespace sliced

// Returns room for one list of the block's bytes, and for two lists at each level of the tree.
sliced::Byte* SlicedCoder::scratch_for(std::size_t plane_bytes) {
  const std::size_t size =
      2 * sliced::max_leaves * (std::min(plane_bytes, sliced::block_bytes) + sliced::slack);
  if (scratch_.size() < size) scratch_.resize(size);
  return scratch_.data();
}

std::optional<std::size_t> SlicedCoder::encode(ByteSpan plane, const Histogram& sample,
                                               std::span<std::byte> out) {
  using sliced::block_bytes;
  const auto lowest = sliced::choose_window(sample);
  if (!lowest || out.size() < 3 * sliced::max_leaves) return std::nullopt;
  auto* const start = reinterpret_cast<sliced::Byte*>(out.data());
  sliced::Encoder encoder(kernels_, sliced::huffman_tree(sample, *lowest), *lowest, start,
                          start + out.size());
  for (std::size_t done = 0; done < plane.size(); done += block_bytes) {
    const auto* values = reinterpret_cast<const sliced::Byte*>(plane.data() + done);
    if (!encoder.add_block(values, std::min(block_bytes, plane.size() - done), scratch_for(plane.size())))
      return std::nullopt;
  }
  return encoder.position() - start;
}

bool SlicedCoder::decode(ByteSpan stored, std::span<std::byte> plane) {
  using sliced::block_bytes;
  sliced::Decoder decoder(kernels_, stored);
  if (!decoder.read_tree()) return false;
  for (std::size_t done = 0; done < plane.size(); done += block_bytes) {
    auto* out = reinterpret_cast<sliced::Byte*>(plane.data() + done);
    if (!decoder.read_node(0, std::min(block_bytes, plane.size() - done), out, scratch_for(plane.size())))
      return false;
  }
  return decoder.is_at_end();
}

}  // namespace ckpt::internal
