#pragma once

#include <string>
#include <utility>
#include <vector>

#include "optimizer_fields.hpp"

namespace ckpt::internal {

// Finds the options that the code has changed since the saved run. A scheduler moves the live options, so the
// checkpoint also holds those that its run started with, and only these are compared.
//
// Invariant: `in_force_` has, for each group, the starting options that the live ones derive from.
template <typename Options>
class InitialOptions {
 public:
  static constexpr const char* key = "initial_options";

  explicit InitialOptions(optim::Optimizer& optimizer) : optimizer_(optimizer) { note_new_groups(); }

  static Map encode(Options& options) {
    Map encoded;
    fields(options, [&](const char* name, const auto& field) { encoded.set(name, encode_field(field)); });
    return encoded;
  }

  List capture() {
    note_new_groups();
    List groups;
    for (Options& options : in_force_) groups.emplace_back(encode(options));
    return groups;
  }

  // Restores the options of every group. `saved` is the whole state of the optimizer.
  void restore(const Map& saved, Loader& loader) {
    note_new_groups();
    std::string replaced;
    for (std::size_t group = 0; group < from_code_.size(); ++group) {
      decode(saved.at("param_groups").as<List>()[group].as<Map>(), live(group), loader);
      in_force_[group] = initial_in(saved, group, loader);
      const Map then = encode(in_force_[group]), now = encode(from_code_[group]);
      Map changed;
      for (const auto& [name, value] : now) {
        if (value == then.at(name)) continue;
        changed.set(name, value);
        replaced += c10::str(replaced.empty() ? "" : "; ", "param_groups.", group, ".", to_string(name),
                             " is ", shown(then.at(name)), ", not ", shown(value));
      }
      if (loader.keeps_new_options()) keep(group, changed, loader);
    }
    if (replaced.empty() || loader.keeps_new_options()) return;
    loader.warn("the saved options have replaced those from the code: " + replaced +
                ". To keep the new ones, resume with keep_new_options");
  }

 private:
  Options& live(std::size_t group) {
    return static_cast<Options&>(optimizer_.param_groups()[group].options());
  }

  void note_new_groups() {
    while (from_code_.size() < optimizer_.param_groups().size()) {
      in_force_.push_back(live(from_code_.size()));
      from_code_.push_back(in_force_.back());
    }
  }

  static void decode(const Map& saved, Options& options, Loader& loader) {
    fields(options, [&](const char* name, auto& field) {
      if (const Value* value = saved.find(name)) FieldDecoder{&loader}(*value, field);
    });
  }

  static std::string shown(const Value& value) {
    const auto* pair = value.get_if<Tuple>();
    return pair ? c10::str("(", describe(pair->items.at(0)), ", ", describe(pair->items.at(1)), ")")
                : describe(value);
  }

  // Python, other tools and release 0.1.0 store no starting options. There a learning rate that differs
  // proves nothing, unless a Python scheduler has noted the initial one.
  Options initial_in(const Map& saved, std::size_t group, Loader& loader) {
    Options initial = live(group);
    const Value* stored = saved.find(key);
    if (stored && stored->get_if<List>() && group < stored->as<List>().size()) {
      decode(stored->as<List>()[group].as<Map>(), initial, loader);
      return initial;
    }
    initial.lr(from_code_[group].lr());
    if (const Value* rate = saved.at("param_groups").as<List>()[group].as<Map>().find("initial_lr"))
      FieldDecoder{&loader}(*rate, initial.lr());
    return initial;
  }

  // A new learning rate is scaled by the factor by which the scheduler had decayed the old one.
  void keep(std::size_t group, const Map& changed, Loader& loader) {
    const double reached = live(group).lr(), initial = in_force_[group].lr();
    decode(changed, live(group), loader);
    if (changed.find("lr") && initial != 0) live(group).lr() *= reached / initial;
    in_force_[group] = from_code_[group];
  }

  optim::Optimizer& optimizer_;
  std::vector<Options> from_code_;
  std::vector<Options> in_force_;
};

}  // namespace ckpt::internal
