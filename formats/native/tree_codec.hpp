#pragma once

#include <functional>
#include <optional>

#include "ckpt/value.hpp"
#include "formats/native/wire.hpp"

namespace ckpt::internal {

// Tensors must be SavedTensor nodes, and are written as their ids. Throws ErrorCode::invalid_argument for
// a tree that a reader would refuse.
void write_tree(WireWriter& writer, const Value& tree);

Value read_tree(WireReader& reader, const std::function<SavedTensor(std::uint64_t id)>& tensor_with_id);

// A packed node is a long container of plain values, held as the bytes that write_tree() would give for it.
// It counts as one node, and takes a few bytes of memory for each item instead of a Value.
inline constexpr const char* packed_tag = "ckpt.packed";

// The start of a container. Its `size` items follow it, or for a map its keys and values in turn.
struct ContainerHead {
  enum class Kind : std::uint8_t { list, tuple, map };
  Kind kind;
  std::size_t size;
};

// These write and read a packed node's bytes item by item. write_tree() writes the items that are not
// containers.
void write_head(WireWriter& writer, ContainerHead head);
std::optional<ContainerHead> read_head(WireReader& reader);  // reads nothing if no container follows
Value read_plain(WireReader& reader);

}  // namespace ckpt::internal
