#pragma once

#include <cstdint>
#include <optional>

#include "store/heartbeat.hpp"
#include "supervise/activity.hpp"

namespace ckpt::internal {

inline constexpr double stop_grace_seconds = 10;
inline constexpr double stuck_save_seconds = 60;

// Says when a trainer that has been told to stop may be killed. It reads no clock and no file.
//
// Invariant: it never allows a kill while a save or an awaited upload makes progress, unless the trainer has
// ignored the signal for many saves.
class StopWatch {
 public:
  // The trainer gets `grace_seconds` to begin a save, or to exit after one. A save or an upload that shows no
  // progress gets `stuck_seconds`, because a single sync can take long.
  StopWatch(double now, double grace_seconds, double stuck_seconds)
      : grace_seconds_(grace_seconds), stuck_seconds_(stuck_seconds), told_(now), last_work_(now) {}

  // `leader` is rank 0's heartbeat. Without one, any writing counts as a save.
  bool allows_kill(double now, const std::optional<Heartbeat>& leader, const Activity& activity);

 private:
  double grace_seconds_;
  double stuck_seconds_;
  double told_;
  double last_work_;
  std::optional<Heartbeat> first_;
  std::int64_t work_ = 0;
};

}  // namespace ckpt::internal
