#include "ckpt/store.hpp"

#include <array>

#include "formats/fail.hpp"
#include "pipeline/parallel.hpp"
#include "store/annotate.hpp"
#include "store/locks.hpp"
#include "store/names.hpp"
#include "store/open_checkpoint.hpp"
#include "store/policy_file.hpp"
#include "store/prune.hpp"
#include "store/refs.hpp"
#include "store/rollback.hpp"

namespace ckpt {

using namespace internal;

namespace {

// Checkpoints can be listed and read whatever has happened to state.json.
Catalog catalog_for_reading(const Context& context) {
  try {
    return Catalog(context);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged) throw;
    context.log.warn("{}", error.what());
    return {context, Catalog::WithoutState{}};
  }
}

// "latest" and "best" move on while a trainer runs, so one that was pruned just now is looked up again.
template <typename Action>
auto retry_if_pruned(const Context& context, std::string_view ref, Action action) {
  constexpr int attempts = 10;
  for (int attempt = 1;; ++attempt) {
    Catalog catalog = catalog_for_reading(context);
    const Item& item = resolve(catalog, ref);
    try {
      return action(catalog, item);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found || attempt == attempts) throw;
    }
  }
}

CheckpointInfo verify_and_record(Catalog& catalog, const Item& item) {
  CheckpointInfo info = verify_item(catalog, item);
  const std::string metrics_problem = item.entry.metrics_problem;
  if (info.status != Status::unreadable) record_damage(catalog, info.id, info.problem);
  // Reported, but not put on record: the state itself is whole, and resume needs nothing else.
  if (info.status == Status::ok && !metrics_problem.empty()) {
    info.status = Status::damaged;
    info.problem = metrics_problem;
  }
  return info;
}

void refuse_single(const Context& context, std::string_view what) {
  if (context.only.empty()) return;
  fail(ErrorCode::invalid_argument, "{} is one checkpoint; {} a run's directory, such as {}", context.only,
       what, context.directory.native());
}

}  // namespace

std::string_view name_of(Status status) {
  constexpr std::array<std::string_view, 4> names{"ok", "damaged", "incomplete", "unreadable"};
  return names.at(static_cast<std::size_t>(status));
}

Store::Store(const std::filesystem::path& path, Logger log) : Store(Context{path, Log(std::move(log))}) {}
Store::Store(Context context) : context_(std::make_shared<const Context>(locate(std::move(context)))) {}

const std::filesystem::path& Store::directory() const { return context_->directory; }

std::vector<CheckpointInfo> Store::list(bool all) const {
  const Catalog catalog = catalog_for_reading(*context_);
  std::vector<CheckpointInfo> infos;
  infos.reserve(catalog.items().size());
  for (const Item& item : catalog.items()) {
    if (context_->only.empty() ? all || item.live : item.name() == context_->only)
      infos.push_back(catalog.info(item));
  }
  return infos;
}

CheckpointInfo Store::find(std::string_view ref) const {
  const Catalog catalog = catalog_for_reading(*context_);
  return catalog.info(resolve(catalog, ref));
}

Checkpoint Store::open(std::string_view ref) const {
  return retry_if_pruned(*context_, ref, [](const Catalog& catalog, const Item& item) {
    return with_context(item.name(), [&] {
      return Checkpoint(std::make_shared<OpenCheckpoint>(catalog, item, worker_count()));
    });
  });
}

RunStatus Store::status() const {
  RunStatus status;
  if (const auto writer = read_writer(*context_))
    status = {writer->phase == WriterRecord::Phase::finished, writer->started};
  const Catalog catalog = catalog_for_reading(*context_);
  for (const Item& item : catalog.items()) {
    if (item.live && item.is_sound()) status.last_progress = item.metadata()->timestamp;
  }
  return status;
}

std::vector<CheckpointInfo> Store::verify(std::optional<std::string_view> ref) {
  if (ref || !context_->only.empty()) {
    return {retry_if_pruned(*context_, ref.value_or("latest"), [](Catalog& catalog, const Item& item) {
      if (!item.entry.is_committed())
        fail(ErrorCode::invalid_state, "{} is incomplete: {}", item.name(), item.entry.problem);
      return with_context(std::string(item.name()), [&] { return verify_and_record(catalog, item); });
    })};
  }
  Catalog catalog = catalog_for_reading(*context_);
  std::vector<CheckpointInfo> infos;
  for (const Item& item : std::vector(catalog.items())) {
    try {
      infos.push_back(verify_and_record(catalog, item));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found) throw;  // pruned since we looked
    }
  }
  try {
    read_state(*context_);
  } catch (const Error& error) {
    infos.push_back({.id = std::string(state_name),
                     .path = directory() / state_name,
                     .status = Status::damaged,
                     .problem = error.what()});
  }
  return infos;
}

PruneReport Store::prune(const PruneOptions& options) {
  refuse_single(*context_, "prune takes");
  Catalog catalog(*context_);
  return internal::prune(catalog, options);
}

RollbackReport Store::rollback(std::string_view ref, bool dry_run) {
  return internal::rollback(*context_, ref, dry_run);
}
RollbackReport Store::undo_rollback(bool dry_run) { return internal::undo_rollback(*context_, dry_run); }

Retention Store::policy() const { return read_policy(*context_); }

Retention Store::set_policy(const Retention& changes, const std::vector<std::string>& unset) {
  refuse_single(*context_, "a policy belongs to");
  const auto changed_policy = [&] {
    Settings settings = to_settings(read_policy(*context_));
    for (const std::string& name : unset) settings.erase(std::string(setting_named(name).name));
    return overridden(from_settings(settings), changes);
  };
  changed_policy();  // a bad name or value must not even leave a lock file
  const Lock lock = lock_store(*context_);
  const Retention policy = changed_policy();
  write_policy(*context_, policy);
  std::string detail;
  for (const auto& [name, value] : to_settings(policy))
    detail += fmt::format("{}{}={}", detail.empty() ? "" : " ", name, value);
  note_event(*context_, "policy changed", "", detail);
  return policy;
}

CheckpointInfo Store::pin(std::string_view ref) {
  return retry_if_pruned(*context_, ref, [](Catalog& catalog, const Item& item) {
    return set_pinned(catalog, std::string(item.name()), true);
  });
}

CheckpointInfo Store::unpin(std::string_view ref) {
  Catalog catalog(*context_);
  return set_pinned(catalog, std::string(resolve(catalog, ref).name()), false);
}

// No second try here: a score belongs to the checkpoint that it was measured on.
CheckpointInfo Store::record(std::string_view ref, const Metrics& metrics) {
  Catalog catalog(*context_);
  return record_metrics(catalog, std::string(resolve(catalog, ref).name()), metrics);
}

}  // namespace ckpt
