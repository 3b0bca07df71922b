#pragma once

#include "ckpt/manager.hpp"
#include "ckpt/store.hpp"
#include "manager/saver.hpp"

// Checkpoints that are added to a store's live line with no resume before them.
namespace ckpt::internal {

// Durable on return. A timestamp that is set is kept.
CheckpointInfo save_once(const std::filesystem::path& directory, const Options& options, const Map& state,
                         Metadata metadata);

// For a caller that has divided the work among ranks, and carries their messages itself. On one rank, this
// holds the store from the making of the folder to the commit. Without a commit, the folder is removed.
class PlannedSave {
 public:
  // A negative step stands for the one after the latest checkpoint's.
  PlannedSave(const std::filesystem::path& directory, const Options& options, const Metadata& metadata);
  PlannedSave(const PlannedSave&) = delete;
  PlannedSave& operator=(const PlannedSave&) = delete;
  ~PlannedSave();

  Path folder() const { return context_.directory / manifest_.identity.id; }

  // On each rank. `boxes` are pairs of a tensor's name and a shard of it, and `values` are trees by name.
  // Returns a message for commit().
  static std::string write_share(const Path& folder, int rank, const List& boxes, const Map& values);

  // Each leaf of `outline` is the name of what goes in its place.
  CheckpointInfo commit(const Map& outline, const std::vector<std::string>& messages);

 private:
  Context context_;
  Options options_;
  Saver saver_;
  Manifest manifest_;
  bool is_open_ = true;
};

}  // namespace ckpt::internal
