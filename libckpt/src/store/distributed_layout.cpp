#include "store/distributed_layout.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

bool has_model_entry(const Map& state) {
  return std::ranges::any_of(state, [](const Map::Entry& it) {
    const std::string key = to_string(it.first);
    return it.second.get_if<Map>() &&
           (key.starts_with("model") || key == "state_dict" || key == "module" || key == "net");
  });
}

// PyTorch's tutorial saves the model and the optimizer as one entry, "app". Composer calls that "state".
Map with_wrapper_removed(const Map& state) {
  const auto is_wrapper = [](const Map::Entry& it) {
    return it.second.get_if<Map>() && has_model_entry(it.second.as<Map>());
  };
  if (has_model_entry(state) || std::ranges::count_if(state, is_wrapper) != 1) return state;
  const Map::Entry& wrapper = *std::ranges::find_if(state, is_wrapper);
  Map result = wrapper.second.as<Map>();
  for (const auto& [key, value] : state) {
    if (key == wrapper.first) continue;
    if (result.find(key)) return state;
    result.set(key, value);
  }
  return result;
}

// A single number may be a weight too, as CLIP's logit_scale is.
bool is_weight(const std::string& name, const Value& value) {
  constexpr std::array counts{"step",  "global_step", "global_steps", "iter_num", "iteration",
                              "epoch", "batch_index", "batch_idx",    "loss",     "timestamp"};
  if (name.starts_with("rng") || std::ranges::count(counts, name) > 0 ||
      ("." + name).find(".optimizer.") != std::string::npos)
    return false;
  return value.get_if<SavedTensor>() || name.ends_with("_extra_state");
}

// torchtitan and Megatron put the weights beside the other parts.
Map with_weights_gathered(const Map& state) {
  if (has_model_entry(state) || state.find("model")) return state;
  Map model, rest;
  for (const auto& [key, value] : state) (is_weight(to_string(key), value) ? model : rest).set(key, value);
  if (model.size() == 0) return state;
  Map result{{"model", std::move(model)}};
  for (const auto& [key, value] : rest) result.set(key, value);
  return result;
}

Key as_number_if_any(const Key& key) {
  const std::string text = to_string(key);
  std::int64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return std::to_string(number) == text ? Key(number) : key;
}

Value with_numbers_as_keys(const Value& value) {
  const Map* map = value.get_if<Map>();
  if (!map) return map_children(value, with_numbers_as_keys);
  Map result;
  for (const auto& [key, child] : *map) result.set(as_number_if_any(key), with_numbers_as_keys(child));
  return result;
}

// Groups entries such as "state.head.weight.exp_avg" by the parameter's name, which lies between `prefix` and
// the last dot.
std::vector<std::pair<std::string, Map>> entries_by_parameter(const Map& flat, std::string_view prefix) {
  std::vector<std::pair<std::string, Map>> parameters;
  Map positions;
  for (const auto& [key, value] : flat) {
    const std::string name = to_string(key);
    const std::size_t dot = name.rfind('.');
    if (!name.starts_with(prefix) || dot <= prefix.size()) continue;
    const std::string parameter = name.substr(prefix.size(), dot - prefix.size());
    if (!positions.find(parameter)) {
      positions.set(parameter, parameters.size());
      parameters.emplace_back(parameter, Map());
    }
    const auto position = static_cast<std::size_t>(positions.at(parameter).as<std::int64_t>());
    parameters[position].second.set(name.substr(dot + 1), value);
  }
  return parameters;
}

// Undoes flatten_optimizer_state_dict. That form has the options of each parameter and no groups, so
// parameters with the same options become a group.
std::optional<Map> unflattened_optimizer(const Map& flat) {
  constexpr std::size_t most_groups = 1000;
  std::vector<std::pair<Map, List>> groups;
  std::size_t used = 0;
  for (const auto& [name, options] : entries_by_parameter(flat, "param_groups.")) {
    auto group = std::ranges::find(groups, options, &std::pair<Map, List>::first);
    if (group == groups.end()) group = groups.emplace(groups.end(), options, List());
    if (groups.size() > most_groups) return std::nullopt;
    group->second.emplace_back(name);
    used += options.size();
  }
  Map state;
  for (const auto& [name, fields] : entries_by_parameter(flat, "state.")) {
    state.set(name, fields);
    used += fields.size();
  }
  if (groups.empty() || used != flat.size()) return std::nullopt;
  List param_groups;
  for (auto& [options, names] : groups) {
    options.set("params", std::move(names));
    param_groups.emplace_back(std::move(options));
  }
  return Map{{"state", std::move(state)}, {"param_groups", std::move(param_groups)}};
}

// Returns the optimizer with numbers for its parameters, and their names in `param_names`.
std::optional<Map> numbered_optimizer(const Map& optimizer) {
  const Value *groups = optimizer.find("param_groups"), *state = optimizer.find("state");
  if (!groups || !groups->get_if<List>() || (state && !state->get_if<Map>())) return std::nullopt;
  Map numbers;
  List new_groups;
  for (const Value& it : groups->as<List>()) {
    const Value* members = it.get_if<Map>() ? it.as<Map>().find("params") : nullptr;
    if (!members || !members->get_if<List>()) return std::nullopt;
    Map group = it.as<Map>();
    List own;
    for (const Value& member : members->as<List>()) {
      const auto* name = member.get_if<std::string>();
      own.push_back(name ? Value(numbers.size()) : member);
      if (name) numbers.set(*name, own.back());
    }
    if (own != members->as<List>()) group.set("param_names", *members);
    group.set("params", std::move(own));
    new_groups.emplace_back(std::move(group));
  }
  Map new_state;
  for (const auto& [key, fields] : state ? state->as<Map>() : Map())
    new_state.set(numbers.find(key) ? numbers.at(key).as<std::int64_t>() : as_number_if_any(key), fields);
  Map result{{"state", {}}};
  for (const auto& [key, value] : optimizer) result.set(key, value);
  result.set("state", std::move(new_state));
  result.set("param_groups", std::move(new_groups));
  return result;
}

}  // namespace

Map as_plain_checkpoint(const Map& state) {
  const Map gathered = with_weights_gathered(with_wrapper_removed(state));
  Map result;
  for (const auto& [key, value] : gathered) {
    const Map* entries = value.get_if<Map>();
    const auto optimizer =
        entries ? numbered_optimizer(unflattened_optimizer(*entries).value_or(*entries)) : std::nullopt;
    const bool is_scheduler = to_string(key).find("sched") != std::string::npos;
    // Lightning numbers its optimizers.
    const bool is_first_optimizer = key == Key("optimizer_0") && !gathered.find("optimizer");
    result.set(is_first_optimizer ? "optimizer" : key, optimizer      ? *optimizer
                                                       : is_scheduler ? with_numbers_as_keys(value)
                                                                      : value);
  }
  // torchtitan has its step here.
  const Value* progress = result.find("train_state");
  const Value* step = progress && progress->get_if<Map>() ? progress->as<Map>().find("step") : nullptr;
  if (step && !result.find("step")) result.set("step", Value(*step));
  return result;
}

}  // namespace ckpt::internal
