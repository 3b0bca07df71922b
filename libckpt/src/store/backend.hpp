#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/context.hpp"
#include "ckpt/store.hpp"
#include "formats/native/sealed_json.hpp"
#include "store/spikes.hpp"
#include "store/summary.hpp"

namespace ckpt::internal {

// The operations of a Store that differ between our own runs, their mirrors and other tools' folders.
// ckpt/store.hpp describes them.
class Backend {
 public:
  explicit Backend(Context located) : context(std::move(located)) {}
  virtual ~Backend() = default;

  virtual std::vector<CheckpointInfo> list(bool all) const = 0;
  virtual CheckpointInfo find(std::string_view ref) const = 0;
  virtual Checkpoint open(std::string_view ref) const = 0;
  virtual RunStatus status() const = 0;
  virtual Liveness liveness(std::chrono::seconds stall_timeout) const = 0;
  virtual Survey survey(std::chrono::seconds stall_timeout) const = 0;
  Survey finished_survey(std::chrono::seconds stall_timeout) const;  // This adds the path and the verdict.
  virtual std::vector<CheckpointInfo> verify(std::optional<std::string_view> ref) const = 0;
  virtual PruneReport prune(const PruneOptions& options) const = 0;
  virtual RollbackReport rollback(std::string_view ref, bool dry_run) const = 0;
  virtual RollbackReport undo_rollback(bool dry_run) const = 0;
  virtual CheckpointInfo set_pinned(std::string_view ref, bool pinned) const = 0;
  virtual CheckpointInfo record(std::string_view ref, const Metrics& metrics) const = 0;

  // By default, these use the files in the context's directory.
  virtual Retention policy() const;
  virtual Retention set_policy(const Retention& changes, const std::vector<std::string>& unset) const;
  virtual RollbackTarget before_spike(bool skips_data) const;
  // Rolls back to a target that has a window.
  virtual RollbackReport rewind(const RollbackTarget& target, bool dry_run) const;
  virtual Windows windows(const std::string& id) const;  // See windows_of().
  // Each call of the result returns the events that are new since the last.
  virtual std::function<std::vector<Json>()> events() const;

  // See Catalog::live_elsewhere().
  virtual std::vector<MirroredCheckpoint> live_elsewhere() const { return {}; }

  // Returns the context of the directory that has ckpt.toml and the store lock.
  virtual Context home(bool /*creates*/) const { return context; }

  virtual bool keeps_events() const { return true; }

  const Context context;

 private:
  bool is_acknowledged(const RunSummary& run, std::chrono::seconds stall_timeout) const;
};

RunStatus status_of(const Catalog& catalog);

// Sets CheckpointInfo::best among the catalog's own infos.
void mark_best(const Catalog& catalog, std::vector<CheckpointInfo>& infos);

}  // namespace ckpt::internal
