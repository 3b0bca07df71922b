#include "store/backend.hpp"

#include <memory>

#include "base/names.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "store/locks.hpp"
#include "store/policy_file.hpp"
#include "store/repair.hpp"
#include "store/resolve.hpp"
#include "store/rewind.hpp"
#include "store/rollback.hpp"

namespace ckpt::internal {

Retention Backend::policy() const { return read_policy(home(false)); }

Retention Backend::set_policy(const Retention& changes, const std::vector<std::string>& unset) const {
  std::vector<std::string> replaced;
  for (const auto& [name, value] : to_settings(changes)) replaced.push_back(name);
  for (const std::string& name : unset) replaced.emplace_back(setting_named(name).name);
  const auto changed_policy = [&] {
    Settings settings = to_settings(read_policy_to_change(home(false), replaced));
    for (const std::string& name : replaced) settings.erase(name);
    return overridden(from_settings(settings), changes);
  };
  // This first call throws for a bad name or value before the lock is taken, so that no lock file is left.
  changed_policy();
  const Lock lock = lock_store(home(true));
  const Retention policy = changed_policy();
  write_policy(home(false), policy, replaced);
  std::string detail;
  for (const auto& [name, value] : to_settings(policy))
    detail += fmt::format("{}{}={}", detail.empty() ? "" : " ", name, value);
  if (keeps_events()) note_event(context, "policy changed", "", detail);
  return policy;
}

RollbackTarget Backend::before_spike(bool skips_data) const {
  if (!keeps_events())
    fail(ErrorCode::unsupported,
         "{} was written by another tool, so it has no record of loss spikes; name the checkpoint to roll "
         "back to",
         context.directory.native());
  return (skips_data ? before_window_of_newest_spike : before_newest_spike)(Catalog(context));
}

RollbackReport Backend::rewind(const RollbackTarget& target, bool dry_run) const {
  return internal::rollback(context, target, dry_run);
}

Windows Backend::windows(const std::string& id) const {
  // A reader of the same run has already warned of a state that can't be read.
  Context quiet = context;
  quiet.log = Log::silent();
  return keeps_events() ? windows_of(catalog_for_reading(quiet), id) : Windows{};
}

std::function<std::vector<Json>()> Backend::events() const {
  if (!keeps_events())
    fail(ErrorCode::unsupported, "{} was written by another tool, so it has no event log",
         context.directory.native());
  return [reader = std::make_shared<EventReader>(context)] { return reader->next(); };
}

Survey Backend::finished_survey(std::chrono::seconds stall_timeout) const {
  check_stall_timeout(stall_timeout);
  Survey found = survey(stall_timeout);
  RunSummary& run = found.summary;
  run.path = context.directory;
  run.needs_attention = !run.problems.empty() || run.state == RunState::stalled ||
                        run.state == RunState::crashed || run.state == RunState::diverged;
  if (run.needs_attention && is_acknowledged(run, stall_timeout)) {
    run.needs_attention = false;
    run.detail += run.detail.empty() ? "acknowledged" : "; acknowledged";
  }
  return found;
}

// The file `acknowledged` counts only until a trainer starts or saves again.
bool Backend::is_acknowledged(const RunSummary& run, std::chrono::seconds stall_timeout) const {
  const auto mark = is_url(context.directory)
                        ? std::nullopt
                        : try_status(*context.fs, context.directory / acknowledged_name);
  if (!mark || liveness(stall_timeout).is_alive()) return false;
  const auto writer = keeps_events() ? read_writer(context) : std::nullopt;
  return mark->modified >=
         std::max(run.last_checkpoint.value_or(Timestamp{}), writer ? writer->started : Timestamp{});
}

void mark_best(const Catalog& catalog, std::vector<CheckpointInfo>& infos) {
  if (!catalog.live_elsewhere().empty()) return;
  try {
    const std::string& best = resolve(catalog, "best").name();
    for (CheckpointInfo& info : infos) info.best = info.id == best;
  } catch (const Error&) {
    // Ignored: no checkpoint has the metric, or ckpt.toml can't be read, and a listing needs neither.
  }
}

RunStatus status_of(const Catalog& catalog) {
  RunStatus status;
  if (const auto writer = read_writer(catalog.context()))
    status = {writer->phase == WriterRecord::Phase::finished, writer->started};
  for (const Item& item : catalog.items()) {
    if (item.live && item.is_sound()) status.last_progress = item.metadata()->timestamp;
  }
  return status;
}

}  // namespace ckpt::internal
