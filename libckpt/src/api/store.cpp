#include "ckpt/store.hpp"

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api/access.hpp"
#include "api/find_runs.hpp"
#include "api/follow.hpp"
#include "api/windows.hpp"
#include "convert/fork.hpp"
#include "foreign/backend.hpp"
#include "formats/fail.hpp"
#include "mirror/backend.hpp"
#include "store/locate.hpp"

namespace ckpt {

using namespace internal;

namespace {

Context context_to_read(const Path& path, const Log& log) { return {path_or_url_to_read(path, log), log}; }

std::shared_ptr<Backend> backend_for(Context context, const std::string& pattern) {
  if (is_url(context.directory) && !pattern.empty())
    fail(ErrorCode::invalid_argument,
         "a pattern names another tool's files, which must be in a local directory");
  if (!is_url(context.directory)) {
    if (auto foreign = foreign_backend(context, pattern)) return foreign;
    context = locate(std::move(context));
  }
  return is_mirror(context) ? mirror_backend(std::move(context)) : run_backend(std::move(context));
}

void refuse_single(const Context& context, std::string_view what) {
  if (context.only.empty()) return;
  fail(ErrorCode::invalid_argument, "{} is one checkpoint; {} a run's directory, such as {}", context.only,
       what, context.directory.native());
}

}  // namespace

Store::Store(const std::filesystem::path& path, Logger log, const std::string& pattern)
    : Store(context_to_read(path, Log(std::move(log))), pattern) {}

Store::Store(Context context, const std::string& pattern)
    : backend_(backend_for(std::move(context), pattern)) {}

const std::filesystem::path& Store::directory() const { return backend_->context.directory; }
std::vector<CheckpointInfo> Store::list(bool all) const { return backend_->list(all); }
CheckpointInfo Store::find(std::string_view ref) const { return backend_->find(ref); }
Checkpoint Store::open(std::string_view ref) const { return backend_->open(ref); }
RunStatus Store::status() const { return backend_->status(); }

RunSummary Store::summary(std::optional<std::chrono::seconds> stall_timeout) const {
  refuse_single(backend_->context, "a summary is of");
  return backend_->finished_survey(stall_timeout.value_or(default_stall_timeout)).summary;
}

std::vector<std::filesystem::path> Store::find_runs(const std::filesystem::path& root, Logger log) {
  const Log warnings(std::move(log));
  return internal::find_runs(
      path_to_read(root, warnings), Runs::all,
      [&](const Path& /*path*/, const Error& error) { warnings.warn("{}", error.what()); });
}

Follower internal::follower_of(const Store& store, const FollowOptions& options) {
  refuse_single(Access::backend_of(store).context, "follow takes");
  const auto as_foreign = [context = Access::backend_of(store).context] {
    return is_url(context.directory) ? nullptr : foreign_backend(context, "");
  };
  return {Access::shared_backend_of(store), as_foreign, options};
}

void Store::follow(const std::function<bool(const Checkpoint&)>& visit, const FollowOptions& options) const {
  for (Follower follower = follower_of(*this, options); !follower.has_ended();) {
    if (const std::optional<Checkpoint> next = follower.poll()) {
      if (!visit(*next)) return;
    } else if (!follower.has_ended()) {
      sleep_seconds(follower.pause_seconds());
    }
  }
}

CheckpointInfo Store::fork(std::string_view ref, const std::filesystem::path& directory) const {
  const Log& log = backend_->context.log;
  return fork_run(*backend_, ref, {directory_to_write(directory, log), log});
}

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
  RollbackTarget target = backend_->before_spike(false);
  RollbackReport report = rollback(target.id, dry_run);
  report.reason = std::move(target.reason);
  return report;
}

RollbackReport internal::rewind_before_spike(const Store& store, bool dry_run) {
  const Backend& backend = Access::backend_of(store);
  refuse_single(backend.context, "a loss spike belongs to");
  return backend.rewind(backend.before_spike(true), dry_run);
}

Windows internal::skipped_data(const Store& store, const std::string& id) {
  return Access::backend_of(store).windows(id);
}

RollbackReport Store::undo_rollback(bool dry_run) { return backend_->undo_rollback(dry_run); }

Retention Store::policy() const { return backend_->policy(); }

Retention Store::set_policy(const Retention& changes, const std::vector<std::string>& unset) {
  refuse_single(backend_->context, "a policy belongs to");
  return backend_->set_policy(changes, unset);
}

CheckpointInfo Store::pin(std::string_view ref) { return backend_->set_pinned(ref, true); }
CheckpointInfo Store::unpin(std::string_view ref) { return backend_->set_pinned(ref, false); }
CheckpointInfo Store::record(std::string_view ref, const Metrics& metrics) {
  return backend_->record(ref, metrics);
}

}  // namespace ckpt
