#pragma once

#include <string>
#include <vector>

#include "ckpt/manager.hpp"
#include "ckpt/store.hpp"
#include "save/saver.hpp"

// Saves that continue a run from its latest checkpoint, with no Manager and no resume before them.
namespace ckpt::internal {

// Lets a caller act before and after the save, while the store is held. It must call `save`.
using SaveWrapper = std::function<void(Publisher& publisher, const std::function<void()>& save)>;

// Adds `state` to the run's live line. The checkpoint is durable on return. `options.log` is not used.
CheckpointInfo save_once(const Context& context, const Options& options, const Map& state, Metadata metadata,
                         const SaveWrapper& wrapper = {});

// A save whose caller has divided the work among the ranks and carries their messages itself, as Distributed
// Checkpoint does. It lives on one rank, and holds the store from the making of the folder to the commit. If
// it is destroyed without a commit, the folder is removed.
class PlannedSave {
 public:
  // A negative step stands for the one after the latest checkpoint's.
  PlannedSave(Context context, const Options& options, Metadata metadata);
  PlannedSave(const PlannedSave&) = delete;
  PlannedSave& operator=(const PlannedSave&) = delete;
  ~PlannedSave();

  Path folder() const { return context_.directory / manifest_.identity.id; }

  // Each rank calls this with the folder as its directory. `shards` are pairs of a tensor's name and a shard
  // of it, and `values` are trees by name. Returns a message for commit().
  static std::string write_rank(const Context& folder, int rank, const List& shards, const Map& values);

  // Each leaf of `outline` names the tensor or value that goes in its place.
  CheckpointInfo commit(const Map& outline, const std::vector<std::string>& messages);

 private:
  Context context_;
  Options options_;
  Team team_;
  Saver saver_;
  Manifest manifest_;
  bool is_open_ = true;
  bool uploads_ = false;
};

}  // namespace ckpt::internal
