#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

const List* items_of(const Value& value) {
  const auto* tuple = value.get_if<Tuple>();
  return tuple ? &tuple->items : value.get_if<List>();
}

}  // namespace

bool is_module_metadata(const Value& entry) {
  const auto* tagged = entry.get_if<Tagged>();
  return tagged && tagged->tag() == "torch.metadata";
}

std::string child_path(const std::string& parent, const std::string& child) {
  if (parent.empty() || child.empty()) return parent + child;
  std::string path;
  path.reserve(parent.size() + 1 + child.size());
  path.append(parent).append(1, '.').append(child);
  return path;
}

bool for_each_child(const Value& value, const std::function<void(const std::string&, const Value&)>& visit) {
  if (const auto* map = value.get_if<Map>()) {
    for (const auto& [key, child] : *map) visit(to_string(key), child);
    return true;
  }
  const List* items = items_of(value);
  if (!items) return false;
  for (std::size_t position = 0; position < items->size(); ++position) {
    visit(std::to_string(position), (*items)[position]);
  }
  return true;
}

void for_each_leaf(const Value& value, const std::string& path,
                   const std::function<void(const std::string&, const Value&)>& visit) {
  if (const auto* tagged = value.get_if<Tagged>()) {
    for_each_leaf(tagged->value(), path, visit);
    return;
  }
  const bool is_container = for_each_child(value, [&](const std::string& key, const Value& child) {
    for_each_leaf(child, child_path(path, key), visit);
  });
  if (!is_container) visit(path, value);
}

std::string path_of_tensor(const Value& tree, std::size_t id) {
  std::string found;
  for_each_leaf(tree, "", [&](const std::string& path, const Value& leaf) {
    const auto* saved = leaf.get_if<SavedTensor>();
    if (found.empty() && saved && saved->id == id) found = path;
  });
  return found;
}

Value map_children(const Value& value, const std::function<Value(const Value&)>& replace) {
  if (const auto* map = value.get_if<Map>()) {
    Map mapped;
    for (const auto& [key, child] : *map) mapped.set(key, replace(child));
    return mapped;
  }
  if (!items_of(value)) return value;
  List items;
  for (const Value& child : *items_of(value)) items.push_back(replace(child));
  return value.get_if<Tuple>() ? Value(Tuple{std::move(items)}) : Value(std::move(items));
}

const Map* entries_in(const Value& value) {
  const auto* tagged = value.get_if<Tagged>();
  return (tagged && tagged->tag() == "python.OrderedDict" ? tagged->value() : value).get_if<Map>();
}

Value map_leaves(const Value& value, const std::string& path,
                 const std::function<Value(const std::string&, const Value&)>& replace) {
  if (const auto* tagged = value.get_if<Tagged>()) {
    return Tagged(tagged->tag(), map_leaves(tagged->value(), path, replace));
  }
  if (const auto* map = value.get_if<Map>()) {
    Map mapped;
    mapped.reserve(map->size());
    for (const auto& [key, child] : *map) {
      mapped.set(key, map_leaves(child, child_path(path, to_string(key)), replace));
    }
    return mapped;
  }
  List items;
  const bool is_sequence = for_each_child(value, [&](const std::string& key, const Value& child) {
    items.push_back(map_leaves(child, child_path(path, key), replace));
  });
  if (!is_sequence) return replace(path, value);
  return value.get_if<Tuple>() ? Value(Tuple{std::move(items)}) : Value(std::move(items));
}

}  // namespace ckpt::internal
