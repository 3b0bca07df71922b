#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "retention/decide.hpp"
#include "store/entry.hpp"
#include "store/state.hpp"

namespace ckpt::internal {

// An entry, and its standing in this store.
struct Item {
  Entry entry;
  Status status = Status::ok;  // counts the damage on record too
  std::int64_t sequence = 0;   // a guess if it is not ours
  bool ours = false;
  bool live = false;
  bool pinned = false;
  bool leftover = false;  // ours, and never committed or half deleted
  std::optional<Timestamp> abandoned_at{};

  const std::string& name() const { return entry.name; }
  const Metadata* metadata() const { return entry.manifest ? &entry.manifest->metadata : nullptr; }
  bool is_sound() const { return status == Status::ok; }
  bool is_good() const { return is_sound() && metadata()->finite && metadata()->suspect.empty(); }

  // Someone who renames or links a checkpoint means to keep it.
  bool is_removable() const { return ours && !entry.is_symlink && entry.identity()->id == entry.name; }

  // Spike holds are left out, because only the catalog knows them.
  Candidate to_candidate(const Retention& policy) const;
};

// A store's checkpoints at one time. It can be brought up to date a part at a time, so that a trainer
// does not read every manifest at every save. Any change makes earlier pointers to items invalid.
class Catalog {
 public:
  explicit Catalog(const Context& context);

  // For looking only, when state.json can't be read: every checkpoint counts as live.
  struct WithoutState {};
  Catalog(const Context& context, WithoutState);

  const Context& context() const { return context_; }
  const std::vector<Item>& items() const { return items_; }  // oldest first
  const Item* named(std::string_view name) const;
  const Item* latest() const;
  std::int64_t next_sequence() const;
  Move move_to(std::int64_t sequence, bool undo) const;

  const StoreState& state() const { return state_; }
  bool has_state_file() const { return stored_state_.has_value(); }
  bool has_checkpoints() const;
  bool is_state_stored() const { return stored_state_ == state_; }

  void rescan();
  void reload_state();
  void reload(const std::vector<std::string>& names);
  void forget(const std::vector<std::string>& names);
  void forget_vanished();

  // Under the store lock, after reload_state().
  void store_state(StoreState state);

  // Holds for this catalog even if state.json can't be written.
  void remember_damage(const std::string& name, const std::string& problem);

  std::string problem_of(const Item& item) const;
  CheckpointInfo info(const Item& item) const;

  // What retention decides on, and the item that each stands for.
  std::vector<Candidate> candidates(const Retention& policy, std::vector<const Item*>& items) const;

 private:
  void scan();
  void derive();
  const std::string* known_damage(const Item& item) const;

  const Context& context_;
  std::vector<Item> items_;
  std::optional<StoreState> stored_state_;
  StoreState state_{.store = random_hex()};
  std::map<std::string, std::string> remembered_damage_;
};

}  // namespace ckpt::internal
