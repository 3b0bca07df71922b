#pragma once

#include "ckpt/store.hpp"
#include "store/context.hpp"

namespace ckpt::internal {

// What of a Store differs between our own runs and other tools'. The methods are described there.
class Backend {
 public:
  explicit Backend(Context located) : context(std::move(located)) {}
  virtual ~Backend() = default;

  virtual std::vector<CheckpointInfo> list(bool all) const = 0;
  virtual CheckpointInfo find(std::string_view ref) const = 0;
  virtual Checkpoint open(std::string_view ref) const = 0;
  virtual RunStatus status() const = 0;
  virtual std::vector<CheckpointInfo> verify(std::optional<std::string_view> ref) const = 0;
  virtual PruneReport prune(const PruneOptions& options) const = 0;
  virtual RollbackReport rollback(std::string_view ref, bool dry_run) const = 0;
  virtual RollbackReport undo_rollback(bool dry_run) const = 0;
  virtual CheckpointInfo set_pinned(std::string_view ref, bool pinned) const = 0;
  virtual CheckpointInfo record(std::string_view ref, const Metrics& metrics) const = 0;

  virtual bool keeps_events() const { return true; }

  const Context context;
};

std::shared_ptr<Backend> native_backend(Context located);

// Null if the path is ours, or holds nothing that another tool is known to write.
std::shared_ptr<Backend> foreign_backend(Context context, const std::string& pattern);

}  // namespace ckpt::internal
