#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "store/heartbeat.hpp"
#include "supervise/activity.hpp"

namespace ckpt::internal {

// Says when a trainer has hung. It reads no clock and no file.
//
// A finished step is progress, and so is a save, a resume or an awaited upload that gets further. Before the
// first step and after the last, the processes' own activity counts too. Between two steps it does not,
// because a rank that waits for a lost one spins.
class StallWatch {
 public:
  StallWatch(double timeout_seconds, double now) : timeout_seconds_(timeout_seconds), last_look_(now) {}

  // The ranks beat this often, and observe() is to be called as often.
  static double interval_for(double timeout_seconds);

  // Returns whether the trainer has hung. `activity` is called only if the answer depends on it.
  bool observe(double seconds, const std::vector<Heartbeat>& ranks,
               const std::function<Activity()>& activity);

  // Returns words such as "rank 1 stopped after step 40, ranks 0 and 2 stopped after step 41".
  std::string describe(const std::vector<Heartbeat>& ranks) const;

 private:
  struct Beat {
    std::int64_t number;
    double first_seen;
  };

  double timeout_seconds_;
  double last_look_;
  // The times below are by this clock, which stands still while the job is suspended with its supervisor.
  double watched_seconds_ = 0;
  double last_progress_ = 0;
  double last_busy_ = 0;  // When the processes last did anything, even if it was only a busy wait.
  std::vector<std::tuple<std::string, std::int64_t, std::int64_t>> last_seen_;
  std::map<std::string, Beat> beats_;  // The newest one for each token.
};

}  // namespace ckpt::internal
