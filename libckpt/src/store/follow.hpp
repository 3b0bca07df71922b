#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "store/backend.hpp"

namespace ckpt::internal {

// Opens the checkpoints of a run one by one, as its trainer saves them. It never waits.
//
// Invariant: the run counts as ended only if its trainer was gone before its checkpoints were last listed, so
// the final one is never missed.
class Follower {
 public:
  // An empty directory may become another tool's run, so `reopen` returns the backend for that, or null.
  using Reopen = std::function<std::shared_ptr<const Backend>()>;
  Follower(std::shared_ptr<const Backend> backend, Reopen reopen, FollowOptions options);

  // Returns nothing if there is no new checkpoint. Unless has_ended() is true then, call it again after
  // pause_seconds().
  std::optional<Checkpoint> poll();
  bool has_ended() const { return has_ended_; }
  double pause_seconds() const { return pause_seconds_; }

 private:
  // An id is used again after a rollback, so the time tells the two checkpoints apart.
  using Seen = std::pair<std::string, Timestamp>;
  static Seen seen_as(const CheckpointInfo& info);

  void look();
  bool is_trainer_gone();
  bool is_on_its_way(const std::string& id) const;
  std::optional<Checkpoint> open_next(std::vector<std::string>& missed);

  std::shared_ptr<const Backend> backend_;
  Reopen reopen_;
  FollowOptions options_;
  std::function<std::vector<Json>()> events_;
  std::deque<std::string> waiting_;  // The ids that are still to be opened, oldest first.
  std::set<Seen> seen_;
  std::optional<double> gone_since_;
  bool was_last_look_ = false;
  bool has_ended_ = false;
  double pause_seconds_ = 0;
};

}  // namespace ckpt::internal
