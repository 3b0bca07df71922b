#pragma once

#include <functional>

#include "ckpt/value.hpp"
#include "formats/native/wire.hpp"

namespace ckpt::internal {

// Tensors must be SavedTensor nodes, and are written as their ids. Throws ErrorCode::invalid_argument for
// a tree that a reader would refuse.
void write_tree(WireWriter& writer, const Value& tree);

Value read_tree(WireReader& reader, const std::function<SavedTensor(std::uint64_t id)>& tensor_with_id);

}  // namespace ckpt::internal
