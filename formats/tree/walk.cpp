#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

const List* items_of(const Value& value) {
  const auto* tuple = value.get_if<Tuple>();
  return tuple ? &tuple->items : value.get_if<List>();
}

// Appends a child's name to a path for as long as it lives. A state may have many thousands of leaves, and
// this saves an allocation for each.
class PathStep {
 public:
  PathStep(std::string& path, const Key& key) : path_(path), size_(path.size()) {
    const auto* text = std::get_if<std::string>(&key);
    if (!path.empty() && !(text && text->empty())) path += '.';
    if (text) {
      path += *text;
    } else {
      path += to_string(key);
    }
  }
  PathStep(const PathStep&) = delete;
  PathStep& operator=(const PathStep&) = delete;
  ~PathStep() { path_.resize(size_); }

 private:
  std::string& path_;
  std::size_t size_;
};

// Calls `visit` for each child of a map, list or tuple, with `path` extended to it. Returns false for any
// other node.
template <typename Visit>
bool step_into_children(const Value& value, std::string& path, const Visit& visit) {
  if (const auto* map = value.get_if<Map>()) {
    for (const auto& [key, child] : *map) {
      const PathStep step(path, key);
      visit(child);
    }
    return true;
  }
  const List* items = items_of(value);
  for (std::size_t position = 0; items && position < items->size(); ++position) {
    const PathStep step(path, static_cast<std::int64_t>(position));
    visit((*items)[position]);
  }
  return items != nullptr;
}

void visit_leaves(const Value& value, std::string& path,
                  const std::function<void(const std::string&, const Value&)>& visit) {
  if (const auto* tagged = value.get_if<Tagged>()) return visit_leaves(tagged->value(), path, visit);
  if (!step_into_children(value, path, [&](const Value& child) { visit_leaves(child, path, visit); }))
    visit(path, value);
}

void edit_leaves_at(Value& value, std::string& path,
                    const std::function<void(const std::string&, Value&)>& edit) {
  if (const auto* tagged = value.get_if<Tagged>()) {
    Value content = tagged->value();  // Other trees may share this.
    edit_leaves_at(content, path, edit);
    value = Tagged(tagged->tag(), std::move(content));
    return;
  }
  // Containers give only const access to their children, but `value` is not const and owns them.
  const auto edit_child = [&](const Value& child) { edit_leaves_at(const_cast<Value&>(child), path, edit); };
  if (!step_into_children(value, path, edit_child)) edit(path, value);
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

void for_each_leaf(const Value& value, std::string path,
                   const std::function<void(const std::string&, const Value&)>& visit) {
  visit_leaves(value, path, visit);
}

void edit_leaves(Value& value, std::string path,
                 const std::function<void(const std::string&, Value&)>& edit) {
  edit_leaves_at(value, path, edit);
}

void mark_per_rank(Value& tree) {
  edit_leaves(tree, "", [](const std::string& /*path*/, Value& leaf) {
    if (auto* view = edit_if<TensorView>(leaf)) view->per_rank = true;
  });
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
  Value mapped = value;
  edit_leaves(mapped, path, [&](const std::string& at, Value& leaf) { leaf = replace(at, leaf); });
  return mapped;
}

}  // namespace ckpt::internal
