#include "mirror/records.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/names.hpp"
#include "events/event.hpp"
#include "formats/fail.hpp"
#include "formats/native/identity_json.hpp"
#include "formats/text/time.hpp"
#include "store/rewind.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view claim_format = "libckpt claim";
constexpr std::string_view change_format = "libckpt change";
constexpr std::string_view claim_prefix = ".mirror/claim-";
constexpr std::string_view change_prefix = ".mirror/change-";
static_assert(claim_prefix.starts_with(records_folder_name) &&
              change_prefix.starts_with(records_folder_name));

// Each kind is stored as the name of its event in the log.
constexpr std::array<std::string_view, 7> change_names{
    "pinned", "unpinned", "rolled back", "rollback undone", "policy changed", "recorded", "damaged"};

std::int64_t leading_number(std::string_view text) {
  std::int64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

// A file that is still being written has another ending.
bool is_record(std::string_view name, std::string_view prefix) {
  return name.starts_with(prefix) && name.ends_with(".json") &&
         leading_number(name.substr(prefix.size())) > 0;
}

std::vector<std::string> record_names(const Listing& listing, std::string_view prefix) {
  std::vector<std::string> names;
  for (auto it = listing.lower_bound(std::string(prefix));
       it != listing.end() && it->first.starts_with(prefix); ++it) {
    if (is_record(it->first, prefix)) names.push_back(it->first);
  }
  return names;
}

// The abandoned checkpoints are kept for a while after the rollback, or after the last of them was saved.
Move move_for(const Catalog& catalog, const Change& change) {
  Move move = move_to(catalog, change.sequence, change.kind == Change::Kind::undo);
  if (change.window) add_window(move, *change.window, catalog.named(change.id));
  move.first = std::max(move.first, change.sequence + 1);
  // An undo also brings back what the rollback set aside and the mirror had not got.
  if (const auto undone = move.undo ? rollback_to_undo(catalog.state().moves) : std::nullopt) {
    const std::int64_t head = catalog.state().moves[*undone].previous_latest;
    if (std::ranges::any_of(catalog.items(),
                            [&](const Item& it) { return it.ours && it.is_sound() && it.sequence == head; }))
      move.parent = std::max(move.parent, head);
  }
  const Item* latest = catalog.latest();
  move.time =
      std::max(change.time, latest && latest->metadata() ? latest->metadata()->timestamp : Timestamp{});
  return move;
}

}  // namespace

std::string encode_claim(const Claim& claim) {
  return seal(claim_format, {{"host", claim.host}, {"state", claim.state}, {"policy", claim.policy}});
}

Claim parse_claim(std::string_view text) {
  Claim claim;
  unseal(text, claim_format,
         [&](const Json& json) { claim = {json.at("host"), json.at("state"), json.at("policy")}; });
  return claim;
}

std::vector<std::string> claim_names(const Listing& listing) { return record_names(listing, claim_prefix); }

std::string newest_owner(const Listing& listing) {
  const std::vector<std::string> names = claim_names(listing);
  if (names.empty()) return {};
  const std::string owner_and_revision = names.back().substr(claim_prefix.size());
  return owner_and_revision.substr(0, owner_and_revision.rfind('-'));
}

std::string next_owner(const std::string& last_owner, const std::string& token) {
  return fmt::format("{:09}-{}", leading_number(last_owner) + 1, token);
}

std::string next_claim_name(const Listing& listing, const std::string& owner) {
  const std::string stem = fmt::format("{}{}-", claim_prefix, owner);
  const std::vector<std::string> own = record_names(listing, stem);
  return fmt::format("{}{:09}.json", stem,
                     own.empty() ? 1 : leading_number(own.back().substr(stem.size())) + 1);
}

std::string encode_change(const Change& change) {
  Json json{{"change", change_names.at(static_cast<std::size_t>(change.kind))},
            {"store", change.store},
            {"time", format_timestamp(change.time)},
            {"id", change.id},
            {"sequence", change.sequence},
            {"settings", change.settings},
            {"metrics", metrics_to_json(change.metrics)},
            {"problem", change.problem}};
  if (change.window) {
    json["features"].push_back(skipped_data_feature);
    json["window"] = window_to_json(*change.window);
  }
  return seal(change_format, json);
}

Change parse_change(std::string_view text) {
  Change change;
  unseal(text, change_format, [&](const Json& json) {
    const auto kind =
        std::ranges::find(change_names, json.at("change").get<std::string>()) - change_names.begin();
    if (kind == std::ssize(change_names))
      fail(ErrorCode::unsupported, "it is a change of an unknown kind; use a newer libckpt");
    change = {.kind = static_cast<Change::Kind>(kind),
              .id = json.at("id"),
              .sequence = sequence_from_json(json.at("sequence")),
              .settings = json.at("settings").get<Settings>(),
              .metrics = metrics_from_json(json.at("metrics")),
              .problem = json.at("problem"),
              .store = json.at("store"),
              .time = timestamp_from_json(json.at("time"))};
    if (json.contains("window")) change.window = window_from_json(json.at("window"));
  });
  return change;
}

bool is_change_name(std::string_view name) { return is_record(name, change_prefix); }

std::string next_change_name(const Listing& listing) {
  const std::vector<std::string> names = record_names(listing, change_prefix);
  const std::int64_t last = names.empty() ? 0 : leading_number(names.back().substr(change_prefix.size()));
  return fmt::format("{}{:09}-{}.json", change_prefix, last + 1, random_hex());
}

StoreState with_change(const Catalog& catalog, const Change& change) {
  using Kind = Change::Kind;
  StoreState state = catalog.state();
  state.changes.insert(change.name);
  if (change.kind == Kind::pin || change.kind == Kind::unpin) {
    state.pins.erase(change.sequence);
    if (change.kind == Kind::pin) state.pins.insert(change.sequence);
    state.pins_changed = std::max(state.pins_changed, change.time);
  } else if (change.moves_line()) {
    const Move move = move_for(catalog, change);
    if (move.undo || move.parent != move.previous_latest || move.windows != live_windows(catalog))
      add_move(state, move);
  } else if (change.kind == Kind::metrics) {
    state.scored.insert(change.sequence);
  } else if (change.kind == Kind::damage) {
    state.damage.erase(change.sequence);
    if (!change.problem.empty()) state.damage[change.sequence] = change.problem;
  }
  return state;
}

Retention with_change(const Retention& policy, const Change& change) {
  Settings settings = to_settings(policy);
  for (const auto& [name, value] : change.settings) {
    settings.erase(name);
    if (!value.empty()) settings.emplace(name, value);
  }
  return from_settings(settings);
}

std::set<std::string> undone_moves(const std::vector<Change>& changes, const StoreState& state) {
  std::set<std::string> undone;
  std::vector<std::string> rollbacks;
  for (const Change& change : changes) {
    if (!change.moves_line() || state.changes.contains(change.name)) continue;
    if (change.kind == Change::Kind::rollback) {
      rollbacks.push_back(change.name);
    } else if (!rollbacks.empty()) {
      undone.insert({rollbacks.back(), change.name});
      rollbacks.pop_back();
    }
  }
  return undone;
}

Json event_of(const Change& change) {
  const bool is_mended = change.kind == Change::Kind::damage && change.problem.empty();
  Json event =
      new_event(is_mended ? "repaired" : change_names.at(static_cast<std::size_t>(change.kind)), change.time);
  if (!change.id.empty()) event["id"] = change.id;
  if (const auto step = step_in_name(change.id)) event["step"] = *step;
  std::string detail = change.problem.empty() ? "on the mirror" : "on the mirror: " + change.problem;
  for (const auto& [name, value] : change.settings) detail += fmt::format(" {}={}", name, value);
  for (const auto& [name, value] : change.metrics) detail += fmt::format(" {}={}", name, value);
  if (change.window) {
    detail += ", and the run leaves out " + describe_data(*change.window);
    put_windows(event, {*change.window});
  }
  event["detail"] = detail;
  return event;
}

}  // namespace ckpt::internal
