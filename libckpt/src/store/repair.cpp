#include "store/repair.hpp"

#include <algorithm>

#include "base/names.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "store/rebuild.hpp"
#include "store/safe_removal.hpp"
#include "store/state_check.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view missing = "it is missing";

// Returns a checkpoint that continues the run's newest one, but that state.json does not know. Either
// state.json is from a backup, or the checkpoint was copied back from a copy of the run. Only the user knows
// which, so it is ignored until they run `ckpt repair`.
const Item* unknown_successor(const Catalog& catalog) {
  const Item* newest = nullptr;
  for (const Item& item : catalog.items()) {
    if (item.ours && item.entry.identity()->id == item.name()) newest = &item;
  }
  const auto found = std::ranges::find_if(catalog.items(), [&](const Item& it) {
    const auto& manifest = it.entry.manifest;
    return newest && !it.ours && manifest && manifest->parent == newest->name() &&
           manifest->identity.store == catalog.state().store && manifest->identity.id == it.name() &&
           manifest->identity.sequence > newest->sequence;
  });
  return found == catalog.items().end() ? nullptr : &*found;
}

// Returns an empty string for a state that is in order.
std::string problem_in(const Catalog& catalog) {
  if (!catalog.has_state_file()) return std::string(catalog.has_checkpoints() ? missing : "");
  const LoggedChanges log = read_pins_and_rollbacks(catalog.context());
  if (const auto sign = sign_of_outdated_state(catalog, log)) return *sign;
  if (const Item* item = unknown_successor(catalog))
    return fmt::format("it does not know of {}, which continues the run", item->name());
  const std::vector<const Item*> pins = lost_pins(catalog, log);
  return pins.empty() ? "" : fmt::format("it does not know that {} is pinned", pins[0]->name());
}

RepairReport repair_under_locks(const Context& context, bool dry_run) {
  RepairReport report;
  std::optional<Catalog> catalog;
  try {
    report.problem = problem_in(catalog.emplace(context));
  } catch (const Error& error) {
    // A file that can't be read, or is of a newer format, may well be right.
    if (error.code() != ErrorCode::damaged) throw;
    report.problem = "it is damaged";
    catalog.emplace(context, Catalog::WithoutState{});
  }
  if (!report.problem.empty()) {
    Rebuilt rebuilt = rebuild_state(*catalog, catalog->stored_state());
    report.not_recovered = std::move(rebuilt.not_recovered);
    if (dry_run) {
      catalog->assume_state(std::move(rebuilt.state));
    } else {
      keep_old_state(context);
      catalog->store_state(std::move(rebuilt.state));
      note_event(context, "state rebuilt", "", report.problem);
    }
  }
  for (const Item& item : catalog->items()) report.checkpoints.push_back(catalog->info(item));
  return report;
}

void warn_of_rebuild(const Context& context, std::string_view problem,
                     const std::vector<std::string>& not_recovered) {
  context.log.warn("{} has been rebuilt, as `ckpt repair` would rebuild it, because {}",
                   (context.directory / state_name).native(), problem);
  for (const std::string& line : not_recovered) context.log.warn("{}", line);
}

// A reader holds no lock, so a trainer may have started, or a rollback been logged, since it read the state.
void check_state_as_reader(Catalog& catalog) {
  const LoggedChanges log = read_pins_and_rollbacks(catalog.context());
  if (!is_state_lost(catalog) && !sign_of_outdated_state(catalog, log)) return;
  catalog.reload_state();
  refuse_lost_state(catalog);
  refuse_outdated_state(catalog, log);
}

}  // namespace

void keep_old_state(const Context& context) {
  const Path path = context.directory / state_name;
  if (const auto text = read_file(*context.fs, path, std::uint64_t{1} << 30))
    replace_file(*context.fs, path.native() + ".before-repair", *text);
}

RepairReport repair(const Context& context, bool dry_run) {
  const RemovalLocks locks(context, locking_against_trainer(dry_run));
  return repair_under_locks(context, dry_run);
}

void repair_and_warn(const Context& context) {
  const RepairReport report = repair_under_locks(context, false);
  warn_of_rebuild(context, report.problem, report.not_recovered);
}

void rebuild_if_lost(Catalog& catalog) {
  catalog.reload_state();
  if (!is_state_lost(catalog)) return;
  const Context& context = catalog.context();
  Rebuilt rebuilt = rebuild_state(catalog, std::nullopt);
  catalog.store_state(std::move(rebuilt.state));
  note_event(context, "state rebuilt", "", missing);
  warn_of_rebuild(context, missing, rebuilt.not_recovered);
}

Catalog catalog_for_reading(const Context& context, std::string* fault) {
  std::optional<Catalog> catalog;
  try {
    catalog.emplace(context);
    if (context.only.empty()) check_state_as_reader(*catalog);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged) throw;
    context.log.warn("{}", error.what());
    if (fault) *fault = error.what();
    if (!catalog) catalog.emplace(context, Catalog::WithoutState{});
    catalog->assume_state(rebuild_state(*catalog, catalog->stored_state()).state);
  }
  return std::move(*catalog);
}

}  // namespace ckpt::internal
