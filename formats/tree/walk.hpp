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

// A Python module whose classes have versions keeps them in one more entry of its map, under this key.
inline constexpr const char* module_metadata_key = "_metadata";
bool is_module_metadata(const Value& entry);

// Joins two paths: "model" and "head.weight" give "model.head.weight".
std::string child_path(const std::string& parent, const std::string& child);

// Calls `visit` for each direct child of a map, list or tuple. Returns false for any other node.
bool for_each_child(const Value& value,
                    const std::function<void(const std::string& key, const Value&)>& visit);

// Calls `visit` for every node that is not a container. For a tagged node, it descends into the value.
void for_each_leaf(const Value& value, std::string path,
                   const std::function<void(const std::string& path, const Value&)>& visit);

// The public interface of a Value has no way to change one in place.
template <typename T>
T* edit_if(Value& value) {
  return const_cast<T*>(value.get_if<T>());
}

// Like for_each_leaf(), but lets `edit` replace each leaf in place.
void edit_leaves(Value& value, std::string path,
                 const std::function<void(const std::string& path, Value&)>& edit);

// Sets TensorView::per_rank on every view in the tree.
void mark_per_rank(Value& tree);

// Returns the first path of the SavedTensor with this id, or an empty string if the tree has none.
std::string path_of_tensor(const Value& tree, std::size_t id);

// Returns a copy of a map, list or tuple with each direct child replaced. Any other node is returned as it
// is.
Value map_children(const Value& value, const std::function<Value(const Value&)>& replace);

// Returns the entries of a map or of a Python OrderedDict, and null for any other node.
const Map* entries_in(const Value& value);

// Returns a copy of the tree in which each leaf is replaced by the result of `replace`.
Value map_leaves(const Value& value, const std::string& path,
                 const std::function<Value(const std::string& path, const Value&)>& replace);

}  // namespace ckpt::internal
