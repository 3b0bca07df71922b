#pragma once

#include <optional>
#include <string>

#include "ranks/team.hpp"
#include "save/publisher.hpp"
#include "trainer/position.hpp"

namespace ckpt::internal {

// Gets the metrics of Manager::record() onto the checkpoint of their step. All ranks may call record(), or
// rank 0 alone. In the second case the others may be in the next step already, so rank 0 must not wait for
// them.
//
// Invariant: metrics are held only on rank 0, and only for the current step, until all ranks save that
// step.
class Recorder {
 public:
  // The save that the caller must now take, if any.
  enum class Save : std::uint8_t { none, by_all_ranks, by_leader };

  Recorder(const Context& context, Team& team, Publisher& publisher)
      : context_(context), team_(team), publisher_(publisher) {}

  // Throws ErrorCode::not_found if that step has no checkpoint.
  void record_on_past_step(std::int64_t step, const Metrics& metrics);
  Save record(const Position& position, const Metrics& metrics);

  bool holds_metrics() const { return held_.has_value(); }
  Metrics held_metrics() const { return held_ ? held_->metrics : Metrics{}; }

  // The trainer calls start_epoch(), where all ranks can save metrics that rank 0 has recorded between
  // epochs.
  void note_epoch_start() { starts_epochs_ = true; }
  void note_saved_by_leader() { held_->is_saved_by_leader = true; }
  void forget_held() { held_.reset(); }
  // Training moves on from `step`. Held metrics that got no checkpoint go to the event log, with a warning.
  void leave_step(std::int64_t step);

 private:
  struct Held {
    Metrics metrics{};
    bool is_saved_by_leader = false;
  };

  bool attach(std::int64_t step, const Metrics& metrics);
  bool do_all_ranks_record(const Round& round) const;

  const Context& context_;
  Team& team_;
  Publisher& publisher_;
  std::optional<Held> held_;
  bool starts_epochs_ = false;
  std::string last_round_;  // The key of the last record's round.
};

}  // namespace ckpt::internal
