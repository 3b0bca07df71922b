#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "ckpt/value.hpp"

// Finds and replaces the nodes of a tree that have one tag. None of these looks inside such a node.
namespace ckpt::internal {

// Returns what `value` holds if it has this tag, and otherwise null.
const Value* content_if(const Value& value, std::string_view tag);

// This builds no paths, so it is cheap enough to run while training waits.
bool contains_tag(const Value& tree, std::string_view tag);

void for_each_tagged(const Value& tree, const std::string& path, std::string_view tag,
                     const std::function<void(const std::string& path, const Value& content)>& visit);

// Returns a copy of the tree in which each such node is replaced by the result of `replace`.
Value map_tagged(const Value& tree, std::string_view tag,
                 const std::function<Value(const Value& content)>& replace);

}  // namespace ckpt::internal
