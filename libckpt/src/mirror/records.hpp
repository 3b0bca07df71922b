#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "formats/native/sealed_json.hpp"
#include "mirror/remote.hpp"
#include "store/catalog.hpp"

// The files in a mirror's .mirror folder. None of them is ever rewritten, so writers need no lock and no
// conditional write.
namespace ckpt::internal {

// The run's state and policy, as the mirror's owner has published them. An owner's name is its generation and
// its token, and the highest name wins. The owner writes a new revision whenever the state or the policy
// changes. The state.json and ckpt.toml at the mirror's top are only copies, because a trainer that has been
// replaced may overwrite them before it finds out.
struct Claim {
  std::string host{};
  std::string state{};   // The text of state.json.
  std::string policy{};  // The text of ckpt.toml.
};

std::string encode_claim(const Claim& claim);
Claim parse_claim(std::string_view text);

std::vector<std::string> claim_names(const Listing& listing);  // The newest comes last.
std::string newest_owner(const Listing& listing);              // Returns "" if there is no claim.
std::string next_owner(const std::string& last_owner, const std::string& token);
std::string next_claim_name(const Listing& listing, const std::string& owner);

// Something that was done on the mirror itself, such as by `ckpt pin URL`.
struct Change {
  enum class Kind : std::uint8_t { pin, unpin, rollback, undo, policy, metrics, damage };

  Kind kind = Kind::pin;
  std::string id{};  // This field and the next name the checkpoint.
  std::int64_t sequence = 0;
  Settings settings{};  // An empty value removes the setting.
  Metrics metrics{};
  std::string problem{};           // If it is empty, the damage has been mended.
  std::optional<Window> window{};  // The data that a rollback makes the run leave out.

  std::string name{};  // The file's name. Changes apply in the order of their names.
  std::string store{};
  Timestamp time{};

  bool moves_line() const { return kind == Kind::rollback || kind == Kind::undo; }
};

std::string encode_change(const Change& change);
Change parse_change(std::string_view text);

bool is_change_name(std::string_view name);
std::string next_change_name(const Listing& listing);

// Returns the catalog's state with the change made and listed in `changes`. A policy and metrics are in other
// files, which the caller changes.
StoreState with_change(const Catalog& catalog, const Change& change);
Retention with_change(const Retention& policy, const Change& change);

// Returns the names of the rollbacks that were undone before `state` got them, and of their undos. They
// cancel out, because making both would set aside the checkpoints that the mirror did not have yet.
std::set<std::string> undone_moves(const std::vector<Change>& changes, const StoreState& state);

// Returns the line for the run's log.
Json event_of(const Change& change);

}  // namespace ckpt::internal
