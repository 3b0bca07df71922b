#include "formats/tree/tagged.hpp"

#include <algorithm>

#include "formats/tree/walk.hpp"

namespace ckpt::internal {

const Value* content_if(const Value& value, std::string_view tag) {
  const auto* tagged = value.get_if<Tagged>();
  return tagged && tagged->tag() == tag ? &tagged->value() : nullptr;
}

bool contains_tag(const Value& tree, std::string_view tag) {
  const auto contains = [&](const Value& child) { return contains_tag(child, tag); };
  if (const auto* tagged = tree.get_if<Tagged>()) return tagged->tag() == tag || contains(tagged->value());
  if (const auto* map = tree.get_if<Map>()) return std::ranges::any_of(*map, contains, &Map::Entry::second);
  if (const auto* tuple = tree.get_if<Tuple>()) return std::ranges::any_of(tuple->items, contains);
  return tree.get_if<List>() && std::ranges::any_of(tree.as<List>(), contains);
}

void for_each_tagged(const Value& tree, const std::string& path, std::string_view tag,
                     const std::function<void(const std::string&, const Value&)>& visit) {
  if (const Value* content = content_if(tree, tag)) return visit(path, *content);
  if (const auto* tagged = tree.get_if<Tagged>()) return for_each_tagged(tagged->value(), path, tag, visit);
  for_each_child(tree, [&](const std::string& key, const Value& child) {
    if (contains_tag(child, tag)) for_each_tagged(child, child_path(path, key), tag, visit);
  });
}

Value map_tagged(const Value& tree, std::string_view tag, const std::function<Value(const Value&)>& replace) {
  if (const Value* content = content_if(tree, tag)) return replace(*content);
  if (const auto* tagged = tree.get_if<Tagged>())
    return Tagged(tagged->tag(), map_tagged(tagged->value(), tag, replace));
  return map_children(tree, [&](const Value& child) { return map_tagged(child, tag, replace); });
}

}  // namespace ckpt::internal
