#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "retention/decide.hpp"
#include "store/entry.hpp"
#include "store/mirror_record.hpp"
#include "store/state.hpp"

namespace ckpt::internal {

// One folder of a store, together with what the store's state says about it.
struct Item {
  Entry entry;
  Status status = Status::ok;  // Unlike entry.status, this includes recorded damage.
  std::int64_t sequence = 0;   // This is only a guess if the folder is not ours.
  bool ours = false;
  bool live = false;
  bool pinned = false;
  bool unfinished = false;   // It provably was never committed, or is half deleted.
  bool leftover = false;     // It is unfinished, and may be removed once its writer is gone.
  bool lacks_score = false;  // Metrics were recorded on it, and their file is missing.
  std::optional<Timestamp> abandoned_at{};
  bool mirrored = false;

  const std::string& name() const { return entry.name; }
  const Metadata* metadata() const { return entry.manifest ? &entry.manifest->metadata : nullptr; }
  bool is_sound() const { return status == Status::ok; }
  bool is_good() const { return is_sound() && is_finite_and_trusted(*metadata()); }

  // A checkpoint that a user has renamed or linked in is never removed, because the user means to keep it.
  bool is_removable() const { return ours && !entry.is_symlink && entry.identity()->id == entry.name; }

  // Whether retention decides on it. That includes a folder that has lost its manifest.
  bool is_candidate() const { return ours && status != Status::unreadable && !unfinished; }

  // Spike holds are left out, because only the catalog knows them.
  Candidate to_candidate(const Retention& policy) const;
};

// A view of a store's folders and its state.json as they were last read. It can be brought up to date one
// part at a time, so that a trainer does not read every manifest at every save.
//
// Invariant: the items are sorted by sequence number, and their fields agree with state(). Other processes
// may have changed the disk since, so code that deletes must reload under the store lock first. Any change to
// the catalog invalidates pointers to its items.
class Catalog {
 public:
  explicit Catalog(const Context& context);

  // This constructor is for read-only use when state.json is damaged. It knows of no pins or rollbacks.
  struct WithoutState {};
  Catalog(const Context& context, WithoutState);

  const Context& context() const { return context_; }
  const std::vector<Item>& items() const { return items_; }  // Oldest first.
  const Item* named(std::string_view name) const;
  const Item* latest() const;
  std::int64_t next_sequence() const;
  Move move_to(std::int64_t sequence, bool undo) const;

  const StoreState& state() const { return state_; }
  const std::optional<StoreState>& stored_state() const { return stored_state_; }  // Without new adoptions.
  bool has_state_file() const { return stored_state_.has_value(); }
  bool has_checkpoints() const;
  bool has_history() const { return has_checkpoints() || !live_elsewhere().empty(); }
  bool is_state_stored() const { return stored_state_ == state_; }

  // This is empty unless the run has a mirror.
  const std::optional<MirrorRecord>& mirror() const { return mirror_; }

  // Returns the checkpoints of the live line that are in the mirror, or on their way there, and have no
  // folder here. The oldest comes first.
  std::vector<MirroredCheckpoint> live_elsewhere() const;

  void rescan();
  void reload_state();
  void reload_mirror();
  void reload(const std::vector<std::string>& names);
  void forget(const std::vector<std::string>& names);
  void forget_vanished();

  // Writes state.json. The caller holds the store lock and has reloaded the state under it, so that no other
  // process's change is lost.
  void store_state(StoreState state);
  // Uses this state without writing it to state.json, for a reader or a dry run.
  void assume_state(StoreState state);

  // Marks a checkpoint as damaged in memory, which works even if state.json can't be written. An empty
  // `problem` takes the mark off.
  void remember_damage(const std::string& name, const std::string& problem);

  // These treat checkpoints as pinned, or as having had metrics recorded, although state.json does not.
  void remember_pin(std::int64_t sequence);
  void remember_scored(const std::set<std::int64_t>& sequences);

  std::string problem_of(const Item& item) const;
  CheckpointInfo info(const Item& item) const;

  // Returns the checkpoints that retention decides on, and appends the item behind each of them to `items`.
  std::vector<Candidate> candidates(const Retention& policy, std::vector<const Item*>& items) const;

 private:
  void read_own_files();
  void scan();
  void derive();
  void find_leftovers();
  const std::string* known_damage(const Item& item) const;

  const Context& context_;
  std::vector<Item> items_;
  std::optional<StoreState> stored_state_;
  std::optional<MirrorRecord> mirror_;
  StoreState state_{.store = random_hex()};
  std::map<std::string, std::string> remembered_damage_;
  std::set<std::int64_t> remembered_pins_;
  std::set<std::int64_t> remembered_scored_;
};

}  // namespace ckpt::internal
