#include "ckpt/store.hpp"

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "events/events.hpp"
#include "foreign/backend.hpp"
#include "formats/fail.hpp"
#include "retention/settings.hpp"
#include "store/locate.hpp"
#include "store/locks.hpp"
#include "store/native_backend.hpp"
#include "store/policy_file.hpp"
#include "store/spikes.hpp"

namespace ckpt {

using namespace internal;

namespace {

Context context_to_read(const Path& path, const Log& log) { return {path_to_read(path, log), log}; }

void refuse_single(const Context& context, std::string_view what) {
  if (context.only.empty()) return;
  fail(ErrorCode::invalid_argument, "{} is one checkpoint; {} a run's directory, such as {}", context.only,
       what, context.directory.native());
}

}  // namespace

Store::Store(const std::filesystem::path& path, Logger log, const std::string& pattern)
    : Store(context_to_read(path, Log(std::move(log))), pattern) {}

Store::Store(Context context, const std::string& pattern) : backend_(foreign_backend(context, pattern)) {
  if (!backend_) backend_ = native_backend(locate(std::move(context)));
}

const std::filesystem::path& Store::directory() const { return backend_->context.directory; }
std::vector<CheckpointInfo> Store::list(bool all) const { return backend_->list(all); }
CheckpointInfo Store::find(std::string_view ref) const { return backend_->find(ref); }
Checkpoint Store::open(std::string_view ref) const { return backend_->open(ref); }
RunStatus Store::status() const { return backend_->status(); }
std::vector<CheckpointInfo> Store::verify(std::optional<std::string_view> ref) {
  return backend_->verify(ref);
}

PruneReport Store::prune(const PruneOptions& options) {
  refuse_single(backend_->context, "prune takes");
  return backend_->prune(options);
}

RollbackReport Store::rollback(std::string_view ref, bool dry_run) {
  return backend_->rollback(ref, dry_run);
}

RollbackReport Store::rollback_before_spike(bool dry_run) {
  refuse_single(backend_->context, "a loss spike belongs to");
  if (!backend_->keeps_events())
    fail(ErrorCode::unsupported, "{} is another tool's, and has no record of its losses",
         directory().native());
  auto [id, reason] = before_newest_spike(Catalog(backend_->context));
  RollbackReport report = rollback(id, dry_run);
  report.reason = std::move(reason);
  return report;
}

RollbackReport Store::undo_rollback(bool dry_run) { return backend_->undo_rollback(dry_run); }

Retention Store::policy() const { return read_policy(backend_->context); }

Retention Store::set_policy(const Retention& changes, const std::vector<std::string>& unset) {
  refuse_single(backend_->context, "a policy belongs to");
  std::vector<std::string> replaced;
  for (const auto& [name, value] : to_settings(changes)) replaced.push_back(name);
  for (const std::string& name : unset) replaced.emplace_back(setting_named(name).name);
  const auto changed_policy = [&] {
    Settings settings = to_settings(read_policy_to_change(backend_->context, replaced));
    for (const std::string& name : replaced) settings.erase(name);
    return overridden(from_settings(settings), changes);
  };
  // This first call throws for a bad name or value before the lock is taken, so that no lock file is left.
  changed_policy();
  const Lock lock = lock_store(backend_->context);
  const Retention policy = changed_policy();
  write_policy(backend_->context, policy, replaced);
  std::string detail;
  for (const auto& [name, value] : to_settings(policy))
    detail += fmt::format("{}{}={}", detail.empty() ? "" : " ", name, value);
  if (backend_->keeps_events()) note_event(backend_->context, "policy changed", "", detail);
  return policy;
}

CheckpointInfo Store::pin(std::string_view ref) { return backend_->set_pinned(ref, true); }
CheckpointInfo Store::unpin(std::string_view ref) { return backend_->set_pinned(ref, false); }
CheckpointInfo Store::record(std::string_view ref, const Metrics& metrics) {
  return backend_->record(ref, metrics);
}

}  // namespace ckpt
