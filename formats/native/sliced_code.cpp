#include "formats/native/sliced_code.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace ckpt::internal::sliced {
namespace {

constexpr std::size_t window = max_leaves - 1;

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
  std::array<std::pair<std::uint32_t, Byte>, max_leaves> heap{};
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
  Encoder(const Tree& tree, Byte lowest, Byte* out, const Byte* end)
      : tree_(tree), lowest_(lowest), out_(out), end_(end) {
    ranks_.fill(unranked);
    write_tree(tree_.size - 1U);
    std::ranges::replace(ranks_, unranked, literal_rank_);
  }

  bool add_block(const Byte* values, std::size_t count, Byte* scratch) {
    values_ = values;
    block_ranks_ = scratch;
    block_end_ = scratch + count;
    kernels_.look_up(values, count, lowest_, ranks_.data(), scratch);
    return write_node(tree_.size - 1U, scratch, count, scratch + count + slack);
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
    // Only an inner node needs its list of ranks. For a leaf, their number is enough.
    const auto list_for = [&](Byte child) {
      return tree_.nodes[child].kind == NodeKind::inner ? std::exchange(scratch, scratch + count + slack)
                                                        : nullptr;
    };
    Byte *const left = list_for(node.left), *const right = list_for(node.right);
    std::memset(ranks + count, 0, 64);
    const std::size_t rights = kernels_.partition(ranks, count, node.value, stored, left, right);
    if (right) scratch = right + rights + slack;
    return write_node(node.left, left, count - rights, scratch) &&
           write_node(node.right, right, rights, scratch);
  }

  const Kernels& kernels_ = usable_kernels();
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

}  // namespace

std::optional<std::size_t> encode(ByteSpan plane, const Histogram& sample, std::span<std::byte> out,
                                  Scratch& scratch) {
  const auto lowest = choose_window(sample);
  if (!lowest || out.size() < 3 * max_leaves) return std::nullopt;
  auto* const start = reinterpret_cast<Byte*>(out.data());
  Encoder encoder(huffman_tree(sample, *lowest), *lowest, start, start + out.size());
  for (std::size_t done = 0; done < plane.size(); done += block_bytes) {
    const auto* values = reinterpret_cast<const Byte*>(plane.data() + done);
    if (!encoder.add_block(values, std::min(block_bytes, plane.size() - done), scratch.data()))
      return std::nullopt;
  }
  return encoder.position() - start;
}

const Byte* Decoder::take(std::size_t size) {
  if (size > rest_.size()) return nullptr;
  return reinterpret_cast<const Byte*>(std::exchange(rest_, rest_.subspan(size)).data());
}

bool Decoder::start(ByteSpan stored) {
  kernels_ = &usable_kernels();
  rest_ = stored;
  tree_.size = 0;
  return is_sliced(stored) && read_tree();
}

// The root is the first node.
bool Decoder::read_tree() {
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

// Returns the `count` bytes that pass through the node. If they need a list, that is in `out`.
std::optional<Child> Decoder::read_node(const Node& node, std::size_t count, Byte* out, Byte* scratch) {
  if (count == 0 || node.kind == NodeKind::value) return Child{.value = node.value};
  const std::size_t size = node.kind == NodeKind::literals ? count : (count + 7) / 8;
  const Byte* stored = take(size);
  if (!stored) return std::nullopt;
  if (node.kind == NodeKind::literals) {
    std::memcpy(out, stored, count);
    return Child{out};
  }
  if (stored[size - 1] >> (count - 8 * (size - 1)) != 0) return std::nullopt;
  if (rest_.size() < slack) {  // The kernels would read past the end of the stored bytes.
    stored = static_cast<const Byte*>(std::memcpy(scratch, stored, size));
    scratch += size;
  }
  const std::size_t rights = count_ones(stored, count);
  Byte *const left_list = scratch, *const right_list = left_list + count - rights + slack;
  scratch = right_list + rights + slack;
  const auto left = read_node(tree_.nodes[node.left], count - rights, left_list, scratch);
  if (!left) return std::nullopt;
  const auto right = read_node(tree_.nodes[node.right], rights, right_list, scratch);
  if (!right) return std::nullopt;
  kernels_->merge(stored, count, *left, *right, out);
  return Child{out};
}

bool Decoder::read_block(std::span<std::byte> block, Scratch& scratch) {
  const std::size_t before = rest_.size();
  if (!read_node(tree_.nodes[0], block.size(), reinterpret_cast<Byte*>(block.data()), scratch.data()))
    return false;
  // The next block is about as long. Its nodes are read one after another, so each cache miss would be felt.
  for (std::size_t ahead = 0; ahead < std::min(before - rest_.size(), rest_.size()); ahead += 64)
    __builtin_prefetch(rest_.data() + ahead);
  return true;
}

}  // namespace ckpt::internal::sliced
