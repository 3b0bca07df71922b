#include "trainer/checkpointer.hpp"

#include "formats/tree/walk.hpp"
#include "pipeline/scattered.hpp"
#include "ranks/leader_log.hpp"

namespace ckpt::internal {
namespace {

void send_to_saver(const Checkpointer& parts, SaveRequest request) {
  request.steps_logged = parts.journal.flush_all();  // A spike must be on record before this save prunes.
  const auto timer = parts.journal.time_saving();
  const StagingRoom room = parts.guard.staging_room();
  request.spare_bytes = room.spare_bytes;
  request.low_memory = room.is_low;
  request.suspect = parts.guard.suspect();
  const auto capture = [&] {
    Map state = parts.tracked.capture();
    parts.guard.watch_devices();
    return state;
  };
  const ScopeExit count_cost([&] { parts.schedule.budget().note_save(parts.seconds()); });
  parts.saver.save(capture, std::move(request));
}

}  // namespace

Metadata Checkpointer::describe(Kind kind, std::string reason) const {
  const StepInfo& info = position.completed_info();
  Metrics metrics = recorder.held_metrics();
  metrics.insert(info.metrics.begin(), info.metrics.end());
  return {.at = *position.at(),
          .loss = info.loss,
          .metrics = std::move(metrics),
          .timestamp = context.now(),
          .kind = kind == Kind::minor ? schedule.repeat_kind() : kind,
          .reason = std::move(reason),
          .micro_batch_size = batch_sizer.size(),
          .full_micro_batch_size = batch_sizer.requested(),
          .alarm = guard.memory().is_raised()};
}

std::exception_ptr Checkpointer::wait_for_failure() const {
  if (recorder.is_offer_open()) return nullptr;
  const auto timer = journal.time_saving();
  std::exception_ptr failure;
  try {
    saver.wait();
  } catch (...) {
    failure = std::current_exception();
  }
  recorder.settle_offer();
  if (failure) position.note_save_failed();
  return failure;
}

void Checkpointer::wait() const {
  if (const auto failure = wait_for_failure()) std::rethrow_exception(failure);
}

// Throwing an earlier failure may end the program, so this step goes to disk first.
void Checkpointer::save(Metadata metadata, Until until) const {
  const auto failure = wait_for_failure();
  write(std::move(metadata), failure ? Until::durable : until);
  if (failure) std::rethrow_exception(failure);
}

// An earlier failure has been logged. Throwing it here would keep the advice to stop from the trainer.
void Checkpointer::save_urgently(Metadata metadata) const {
  wait_for_failure();
  write(std::move(metadata), Until::durable);
}

void Checkpointer::write(Metadata metadata, Until until) const {
  const bool is_scheduled = metadata.kind != Kind::emergency;
  SaveRequest request{.metadata = std::move(metadata), .durable = until == Until::durable};
  if (until == Until::buffers_copied) {
    // It is set even if this rank copies at once, because other ranks may not.
    request.watch = [this] {
      ChangeWatch watch;
      if (!updates.allows_overlap()) return watch;
      faults.pass_over("tensors can't be watched for changes, so a save does not overlap",
                       [&] { watch = tracked.watch(); });
      return watch;
    };
  }
  send_to_saver(*this, std::move(request));
  position.note_saved(true);
  recorder.forget_held();
  if (is_scheduled) schedule.note_save(seconds());
}

void Checkpointer::write_on_leader(Metadata metadata, Until until) const {
  SaveRequest request{.metadata = std::move(metadata), .durable = until == Until::durable};
  request.metadata.first_rank_only = true;
  send_to_saver(*this, std::move(request));
  position.note_saved(false);
  recorder.note_saved_by_leader();
}

void Checkpointer::write_as_offered(Metadata metadata, Until until) const {
  recorder.save_as_offered([&](SaveRequest::Offer offer) {
    send_to_saver(
        *this,
        {.metadata = std::move(metadata), .durable = until == Until::durable, .offer = std::move(offer)});
  });
}

bool Checkpointer::has_resume_point() const {
  return position.is_step_saved(position.at()->step) && schedule.due_as_repeat().empty();
}

void Checkpointer::save_for_metrics(Recorder::Save save, const Metrics& metrics, StateChanges changes,
                                    Until until) const {
  if (save == Recorder::Save::none || save == Recorder::Save::under_way) return;
  const bool is_alone = save == Recorder::Save::by_leader;
  Metadata metadata = describe(Kind::minor, recorded_reason + std::string(is_alone ? " on rank 0" : ""));
  for (const auto& [name, value] : metrics) metadata.metrics[name] = value;
  metadata.mid_step = changes.is_mid_step;
  const bool needs_repeat =
      (changes.is_mid_step || (is_alone && changes.has_other_weights)) && !has_resume_point();
  const Kind kind = metadata.kind;
  if (is_alone)
    write_on_leader(std::move(metadata), until);
  else if (save == Recorder::Save::offered)
    write_as_offered(std::move(metadata), until);
  else
    write(std::move(metadata), until);
  if (needs_repeat) schedule.repeat_save(recorded_reason, kind);
  // A later save of this step may have other weights, and must not get these metrics.
  if (changes.has_other_weights) recorder.leave_step(position.at()->step);
}

void Checkpointer::save_as_granted(const Proposal& granted, const std::string& due, Until until) const {
  const Kind kind = granted.major ? Kind::major : Kind::minor;
  if (granted.stop.empty() && granted.alarm.empty()) return save(describe(kind, due), until);
  const std::string& cause = granted.alarm.empty() ? granted.stop : granted.alarm;
  const LeaderLog log(context, team);
  log.warn("{}; saving step {}", cause, position.at()->step);
  log.event(granted.stop.empty() ? "alarm" : preempted_event, cause);
  save_urgently(due.empty() ? describe(Kind::emergency, cause) : describe(kind, due + "; " + cause));
  guard.note_saved(granted);
}

bool Checkpointer::has_shards() const {
  const Value state = tracked.capture();
  bool found = is_scattered(state);
  for_each_leaf(state, "", [&](const std::string& /*path*/, const Value& leaf) {
    const auto* view = leaf.get_if<TensorView>();
    found |= view && view->whole_shape() != view->shape;
  });
  return found;
}

void Checkpointer::warn_of_unstorable_state() const {
  faults.pass_over("as it is now, the state can't be saved",
                   [&] { saver.warn_of_missing(tracked.capture()); });
}

void Checkpointer::before_update() const {
  finish_copy();
  saver.note_before_update();
}

void Checkpointer::finish_copy() const {
  if (!saver.is_copying()) return;
  const auto timer = journal.time_saving();
  saver.finish_copy();
}

bool Checkpointer::finish_copy_unannounced() const {
  if (!saver.is_copying()) return true;
  const std::optional<Metadata> doubtful = [&] {
    const auto timer = journal.time_saving();
    return saver.finish_copy_unannounced();
  }();
  if (!doubtful || !wait_for_failure()) return true;
  schedule.repeat_save(doubtful->reason, doubtful->kind);
  return false;
}

void Checkpointer::check_copy_has_ended(const Progress& at) const {
  if (at.step > position.latest_step()) saver.note_later_step();
}

}  // namespace ckpt::internal
