#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/context.hpp"
#include "ckpt/store.hpp"

namespace ckpt::internal {

// The operations of a Store that differ between our own runs and other tools' folders. ckpt/store.hpp
// describes them.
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

}  // namespace ckpt::internal
