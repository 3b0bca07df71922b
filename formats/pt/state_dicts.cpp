#include <algorithm>

#include "formats/fail.hpp"
#include "formats/pt/pt.hpp"
#include "formats/pt/unpickle.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

// Returns the attributes of a pickled object whose class name begins with `prefix`, and null for any other
// value.
const Map* attributes_of(const Value& value, std::string_view prefix = "") {
  const auto* tagged = value.get_if<Tagged>();
  const Map* object = tagged && tagged->tag() == object_tag ? tagged->value().get_if<Map>() : nullptr;
  const Value* type = object ? object->find("class") : nullptr;
  const Value* state = object ? object->find("state") : nullptr;
  const bool matches = type && type->get_if<std::string>() && type->as<std::string>().starts_with(prefix);
  return matches && state ? state->get_if<Map>() : nullptr;
}

const Map* archive_of(const Value& value) { return attributes_of(value, "__torch__."); }

const Map& inner_archive(const Map& archive, std::string_view key) {
  const Map* inner = archive_of(archive.at(std::string(key)));
  if (!inner) fail(ErrorCode::mismatch, "{} is not an archive", key);
  return *inner;
}

// LibTorch writes an undefined tensor, such as a bias that is switched off, as none.
void flatten_archive(const Map& archive, const std::string& prefix, Map& flat) {
  for (const auto& [key, value] : archive) {
    const std::string name = child_path(prefix, to_string(key));
    if (const Map* inner = archive_of(value)) {
      flatten_archive(*inner, name, flat);
    } else if (key != Key("training") && key != Key("_is_full_backward_hook")) {
      flat.set(name, value);
    }
  }
}

// LibTorch keys the state by each parameter's address, and lists the addresses by group.
Map optimizer_of(const Map& archive) {
  const Map& saved_groups = inner_archive(archive, "param_groups");
  const Map& saved_states = inner_archive(archive, "state");
  Map states;
  List groups;
  std::int64_t number = 0;
  for (std::string key; saved_groups.find(key = fmt::format("param_groups/{}", groups.size()));) {
    const Map& saved = inner_archive(saved_groups, key);
    List numbers;
    while (const Value* address = saved.find(fmt::format("params/{}", numbers.size()))) {
      const auto& name = address->as<std::string>();
      if (saved_states.find(name)) states.set(number, inner_archive(saved_states, name));
      numbers.emplace_back(number++);
    }
    Map group = inner_archive(saved, "options");
    group.set("params", std::move(numbers));
    groups.emplace_back(std::move(group));
  }
  return {{"state", std::move(states)}, {"param_groups", std::move(groups)}};
}

bool lists_name(const Value* names, const Key& key) {
  const auto* set = names ? names->get_if<Tagged>() : nullptr;
  return set && set->value().get_if<List>() &&
         std::ranges::count(set->value().as<List>(), Value(to_string(key))) > 0;
}

bool flatten_module(const Value& module, const std::string& prefix, Map& flat) {
  const Map* attributes = attributes_of(module);
  const auto member = [&](const char* name) {
    return attributes && attributes->find(name) ? entries_in(attributes->at(name)) : nullptr;
  };
  if (!member("_parameters") || !member("_buffers") || !member("_modules")) return false;
  for (const Map* own : {member("_parameters"), member("_buffers")}) {
    for (const auto& [key, tensor] : *own) {
      if (!tensor.is_none() && !lists_name(attributes->find("_non_persistent_buffers_set"), key))
        flat.set(child_path(prefix, to_string(key)), tensor);
    }
  }
  for (const auto& [key, child] : *member("_modules"))
    flatten_module(child, child_path(prefix, to_string(key)), flat);
  return true;
}

}  // namespace

Value from_libtorch_archive(const Value& root) {
  const Map* archive = archive_of(root);
  if (!archive) return root;
  if (archive->find("pytorch_version") && archive->find("param_groups") && archive->find("state"))
    return optimizer_of(*archive);
  Map flat;
  flatten_archive(*archive, "", flat);
  return flat;
}

Value as_state_dict(const Value& value) {
  Map flat;
  if (flatten_module(value, "", flat)) return flat;
  return entries_in(value) ? *entries_in(value) : value;
}

}  // namespace ckpt::internal
