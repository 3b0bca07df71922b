#include "store/repair.hpp"

#include "base/names.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "store/rebuild.hpp"
#include "store/safe_removal.hpp"
#include "store/state_check.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view missing = "it is missing";

// Returns an empty string for a state that is in order.
std::string problem_in(const Catalog& catalog) {
  if (!catalog.has_state_file()) return std::string(catalog.has_checkpoints() ? missing : "");
  const LoggedChanges log = read_pins_and_rollbacks(catalog.context());
  if (const auto sign = sign_of_outdated_state(catalog, log)) return *sign;
  const std::vector<const Item*> pins = lost_pins(catalog, log);
  return pins.empty() ? "" : fmt::format("it does not know that {} is pinned", pins[0]->name());
}

void keep_old_state(const Context& context) {
  const Path path = context.directory / state_name;
  if (const auto text = read_file(*context.fs, path, std::uint64_t{1} << 30))
    replace_file(*context.fs, path.native() + ".before-repair", *text);
}

}  // namespace

RepairReport repair(const Context& context, bool dry_run) {
  const RemovalLocks locks(context, dry_run ? Locking::probe_store_and_writer : Locking::store_and_writer);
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

void rebuild_if_lost(Catalog& catalog) {
  catalog.reload_state();
  if (!is_state_lost(catalog)) return;
  const Context& context = catalog.context();
  Rebuilt rebuilt = rebuild_state(catalog, std::nullopt);
  catalog.store_state(std::move(rebuilt.state));
  note_event(context, "state rebuilt", "", missing);
  context.log.warn("{} was missing, and has been rebuilt as by `ckpt repair`",
                   (context.directory / state_name).native());
  for (const std::string& line : rebuilt.not_recovered) context.log.warn("{}", line);
}

}  // namespace ckpt::internal
