#pragma once

#include <functional>
#include <string>

#include "ckpt/value.hpp"

namespace ckpt::internal {

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

// "model" and "head.weight" give "model.head.weight".
std::string child_path(const std::string& parent, const std::string& child);

// Calls `visit` for each direct child of a map, list or tuple. Returns false for any other node.
bool for_each_child(const Value& value,
                    const std::function<void(const std::string& key, const Value&)>& visit);

// Calls `visit` for every node that has no children of its own, looking through tags.
void for_each_leaf(const Value& value, const std::string& path,
                   const std::function<void(const std::string& path, const Value&)>& visit);

// The first path of the SavedTensor with this id; empty if the tree has none.
std::string path_of_tensor(const Value& tree, std::size_t id);

// A copy of a map, list or tuple with each direct child replaced. Any other node stays as it is.
Value map_children(const Value& value, const std::function<Value(const Value&)>& replace);

// Those of a map or of Python's OrderedDict; else null.
const Map* entries_in(const Value& value);

// A copy of the tree with each leaf replaced by what `replace` gives for it.
Value map_leaves(const Value& value, const std::string& path,
                 const std::function<Value(const std::string& path, const Value&)>& replace);

}  // namespace ckpt::internal
