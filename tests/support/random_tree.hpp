#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <random>

#include "formats/tree/dtype_traits.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"

// The elements in row-major order, by the plainest means.
inline ckpt::Bytes packed_bytes(const ckpt::TensorView& view) {
  const std::size_t size = ckpt::size_of(view.dtype);
  const ckpt::Shape strides = ckpt::internal::strides_of(view);
  ckpt::Bytes bytes(ckpt::internal::byte_size(view.dtype, view.shape));
  for (std::size_t element = 0; element < bytes.size() / size; ++element) {
    auto rest = static_cast<std::int64_t>(element);
    std::int64_t offset = 0;
    for (std::size_t d = view.shape.size(); d-- > 0; rest /= view.shape[d])
      offset += rest % view.shape[d] * strides[d];
    std::memcpy(&bytes[element * size],
                static_cast<std::byte*>(view.data) + offset * static_cast<std::int64_t>(size), size);
  }
  return bytes;
}

// A tree that compares by its tensors' content.
inline ckpt::Value by_content(const ckpt::Value& tree) {
  return ckpt::internal::map_leaves(tree, "", [](const std::string&, const ckpt::Value& leaf) -> ckpt::Value {
    const auto* view = leaf.get_if<ckpt::TensorView>();
    if (!view) return leaf;
    return ckpt::Tagged(ckpt::describe(leaf), packed_bytes(*view));
  });
}

class RandomTrees {
 public:
  explicit RandomTrees(std::uint64_t seed) : random_(seed) {}

  std::int64_t below(std::int64_t end) {
    return static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(end));
  }

  // With its dimensions in any order in memory, and gaps between them.
  ckpt::TensorView tensor(ckpt::DType dtype, const ckpt::Shape& shape) {
    std::vector<std::size_t> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    const bool strided = below(2) == 0;
    if (strided) std::ranges::shuffle(order, random_);
    ckpt::Shape strides(shape.size());
    std::int64_t span = strided ? 1 + below(2) : 1;
    for (const std::size_t d : order)
      span = (strides[d] = span) * std::max<std::int64_t>(shape[d], 1) + (strided ? below(3) : 0);
    const auto memory = std::make_shared<ckpt::Bytes>(static_cast<std::size_t>(span) * ckpt::size_of(dtype));
    const std::array<int, 4> masks{below(2) ? 0xFF : 0, 0xFF, below(2) ? 0xFF : 0x81, below(2) ? 0xFF : 0x3};
    for (std::size_t i = 0; i < memory->size(); ++i)
      (*memory)[i] = static_cast<std::byte>(random_() & masks[i % 4]);
    return {.data = memory->data(), .dtype = dtype, .shape = shape, .strides = strides, .owner = memory};
  }

  ckpt::DType dtype() { return static_cast<ckpt::DType>(below(ckpt::internal::dtype_count)); }

  ckpt::Shape shape() {
    ckpt::Shape lengths(static_cast<std::size_t>(below(5)));
    for (std::int64_t& length : lengths) length = below(9);
    return lengths;
  }

  std::string text() {
    std::string bytes(static_cast<std::size_t>(below(12)), ' ');
    for (char& byte : bytes) byte = static_cast<char>(random_());
    return bytes;
  }

  ckpt::Value tree(int depth) {
    switch (below(depth > 0 ? 14 : 8)) {
      case 0:
        return {};
      case 1:
        return below(2) == 0;
      case 2:
        return random_() >> below(2) * below(64);
      case 3:
        return std::bit_cast<double>(random_() | (below(3) == 0 ? 0x7FF0000000000000 : 0));
      case 4:
        return text();
      case 5:
        return packed_bytes(tensor(ckpt::DType::uint8, {below(20)}));
      case 6:
      case 7:
        return tensor(dtype(), shape());
      case 8:
        return list(depth);
      case 9:
        return ckpt::Tuple{list(depth)};
      case 10:
        return ckpt::Tagged(text(), tree(depth - 1));
      default:
        ckpt::Map map;
        for (const ckpt::Value& item : list(depth))
          map.set(below(2) ? ckpt::Key(text()) : ckpt::Key(below(100) - 50), item);
        return map;
    }
  }

 private:
  ckpt::List list(int depth) {
    ckpt::List items(static_cast<std::size_t>(below(6)));
    for (ckpt::Value& item : items) item = tree(depth - 1);
    return items;
  }

  std::mt19937_64 random_;
};
