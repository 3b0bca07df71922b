#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "ranks/save_offer.hpp"
#include "ranks/team.hpp"
#include "save/saver.hpp"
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
  enum class Save : std::uint8_t {
    none,
    under_way,  // No new save: the metrics go to one that is under way, which rank 0 can't wait for.
    by_all_ranks,
    by_leader,
    offered,  // Each rank saves its shards as soon as it gets to record(), if it ever does.
  };

  // What the Recorder needs from its caller.
  struct Hooks {
    std::function<void()> wait_for_save;
    std::function<bool()> has_shards;
  };

  Recorder(const Context& context, Team& team, Position& position, Saver& saver)
      : context_(context), team_(team), position_(position), saver_(saver) {}

  void start() { calls_.start_posting(team_); }  // Called once the ranks have joined.

  // Throws ErrorCode::not_found if that step has no checkpoint.
  void record_on_past_step(std::int64_t step, const Metrics& metrics, const Hooks& hooks);
  Save record(const Metrics& metrics, StateChanges changes, const Hooks& hooks);

  // After Save::offered, this calls `save` with what the Saver needs to know.
  void save_as_offered(const std::function<void(SaveRequest::Offer)>& save);
  // Every call that all ranks must make begins with this. From then on, an answer to the offer is sure to
  // come.
  void note_joint_call();
  // Whether rank 0 has offered a save, and the answer may be waiting for rank 0's own next step.
  bool is_offer_open();
  // Takes note of the answer, if it is known.
  void settle_offer();
  // The same, after waiting at most `seconds` for it.
  void wait_for_answer(double seconds);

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

  struct Offered {
    std::shared_ptr<SaveOffer> offer;
    Progress at;
    std::optional<Metrics> left_metrics{};  // What was held, once training has moved on from that step.
  };

  Save choose_save(const Round& round, const Metrics& metrics, StateChanges changes, const Hooks& hooks);
  bool may_wait() { return !is_offer_open() && !saver_.needs_other_trainers(); }
  bool attach(std::int64_t step, const Metrics& metrics);
  void attach_after_save(std::int64_t step, const Metrics& metrics);
  void hold(const Metrics& metrics);
  void log_without_shards(std::int64_t step, const Metrics& metrics) const;
  bool do_all_ranks_record(const Round& round) const;

  const Context& context_;
  Team& team_;
  Position& position_;
  Saver& saver_;
  std::optional<Held> held_;
  std::optional<Offered> offered_;
  bool starts_epochs_ = false;
  Round last_round_;
  JointCalls calls_;
};

}  // namespace ckpt::internal
