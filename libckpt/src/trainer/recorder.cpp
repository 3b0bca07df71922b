#include "trainer/recorder.hpp"

#include <utility>

#include "events/events.hpp"
#include "formats/fail.hpp"
#include "ranks/backoff.hpp"
#include "store/annotate.hpp"
#include "store/resolve.hpp"

namespace ckpt::internal {
namespace {

// Rank 1 posts here when it records. It stands for all followers, because either all of them record or none
// does.
constexpr const char* recording_key = "recording";

// Rank 0 waits briefly for that sign, or much longer if it came the last time.
constexpr double short_wait_seconds = 0.5;
constexpr double long_wait_seconds = 60;

}  // namespace

// Returns false if the step has no sound checkpoint.
bool Recorder::attach(std::int64_t step, const Metrics& metrics) {
  return publisher_.with_writer([&](StoreWriter& writer) {
    const Item* item = live_at_step(writer.catalog(), step);
    if (!item || !item->is_sound()) return false;
    record_metrics(writer.catalog(), std::string(item->name()), metrics);
    writer.prune();
    return true;
  });
}

bool Recorder::do_all_ranks_record(const Round& round) const {
  if (team_.is_alone()) return true;
  const bool did_before = team_.messages().peek(recording_key) == Value(last_round_);
  Backoff backoff(did_before ? long_wait_seconds : short_wait_seconds, team_.size());
  while (team_.messages().peek(recording_key) != Value(round.key)) {
    if (!backoff.pause()) return false;
  }
  return true;
}

void Recorder::record_on_past_step(std::int64_t step, const Metrics& metrics) {
  if (team_.is_leader() && !attach(step, metrics))
    fail(ErrorCode::not_found, "step {} has no checkpoint to record on, and training has moved on", step);
}

Recorder::Save Recorder::record(const Position& position, const Metrics& metrics) {
  const Progress& at = *position.at();
  const Round round = team_.next_round("record", at.step, fmt::format("to record on step {}", at.step));
  if (team_.rank() == 1) team_.messages().post(recording_key, round.key);

  // A checkpoint at this step that an earlier start left, and that was not resumed, has other weights.
  const bool is_saved = position.is_step_saved(at.step) || (held_ && held_->is_saved_by_leader);
  bool is_attached = false;
  const Value all_save = team_.decide(round, [&] {
    is_attached = is_saved && attach(at.step, metrics);
    return !is_attached && do_all_ranks_record(round);
  });
  last_round_ = round.key;
  if (all_save.as<bool>()) return Save::by_all_ranks;
  if (!team_.is_leader()) return Save::none;
  if (is_attached) {
    if (held_) held_->metrics.insert(metrics.begin(), metrics.end());
    return Save::none;
  }

  Held& held = held_ ? *held_ : held_.emplace(Held{});
  for (const auto& [name, value] : metrics) held.metrics[name] = value;
  // If an epoch is about to start, all ranks save then. Otherwise rank 0 saves what it has, which is enough
  // to keep the best weights.
  return starts_epochs_ && at.batch_index == 0 ? Save::none : Save::by_leader;
}

void Recorder::leave_step(std::int64_t step) {
  const auto held = std::exchange(held_, std::nullopt);
  if (!held || held->is_saved_by_leader) return;
  std::string detail = fmt::format("step {}, with no checkpoint:", step);
  for (const auto& [name, value] : held->metrics) detail += fmt::format(" {}={}", name, value);
  note_event(context_, "recorded", "", detail);
  context_.log.warn("rank 0 can't save shards alone, so it has only logged {}; call record on every rank",
                    detail);
}

}  // namespace ckpt::internal
