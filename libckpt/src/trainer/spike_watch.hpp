#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>

#include "health/spike_rule.hpp"
#include "health/windows.hpp"
#include "save/publisher.hpp"

namespace ckpt::internal {

// Passes the losses through the spike rule, and puts each spike on record with its window of data and a hold
// on the last good checkpoint before it. It says when a rewind is due. Only the leader uses it.
//
// Invariant: a spike is on record before the prune that follows the next commit.
class SpikeWatch {
 public:
  SpikeWatch(const Context& context, const Options& options, Publisher& publisher)
      : context_(context), options_(options), publisher_(publisher) {}

  // The trainer goes on from `at`. The rule learns the losses up to there from the event log.
  void restart(const Progress& at, Windows windows);

  // Called after each step, before that step's loss is observed.
  void note_position(const Progress& at);

  // Never waits for a save's data to be written.
  void observe(std::int64_t step, double loss);

  // Whether this step's loss should be read at once, because a rewind may depend on it.
  bool needs_losses(std::int64_t step) const;

  bool is_rewind_due() const { return to_rewind_.has_value(); }

  // Puts the rewind on record, so that the next resume makes it. No save may be under way. Throws if it can't
  // be made.
  void order_rewind();

  // The trainer ends. If its last loss was not finite, the run has diverged, however few losses show that.
  // With `rewind`, `ckpt run` then starts it again.
  void finish();

 private:
  struct Report;

  Report report_of(const SpikeNews& news) const;
  void report(const SpikeNews& news);
  void replay(const std::map<std::int64_t, double>& losses, std::optional<Spike> newest);

  const Context& context_;
  const Options& options_;
  Publisher& publisher_;
  SpikeRule rule_;
  Windows windows_;
  std::deque<Progress> positions_;  // Those of the latest steps.
  std::int64_t seen_at_ = 0;        // The step at which the newest spike was first seen.
  std::optional<double> last_loss_;
  std::optional<Spike> to_rewind_;
  bool has_failed_ = false;  // That rewind can't be made.
};

}  // namespace ckpt::internal
