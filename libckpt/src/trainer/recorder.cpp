#include "trainer/recorder.hpp"

#include <algorithm>
#include <utility>

#include "events/events.hpp"
#include "formats/fail.hpp"
#include "mirror/parts.hpp"
#include "ranks/backoff.hpp"
#include "store/annotate.hpp"
#include "store/repair.hpp"
#include "store/resolve.hpp"

namespace ckpt::internal {
namespace {

// Rank 1 posts here when it records. It stands for all followers, because either all of them record or none
// does.
constexpr const char* recording_key = "recording";

// Rank 0 waits briefly for that sign, or much longer if it came the last time.
constexpr double short_wait_seconds = 0.5;
constexpr double long_wait_seconds = 60;

const Item* sound_at_step(const Catalog& catalog, std::int64_t step) {
  const Item* item = live_at_step(catalog, step);
  return item && item->is_sound() ? item : nullptr;
}

// Returns false if the step has no sound checkpoint, here or in the mirror.
bool record_at_step(Catalog& catalog, std::int64_t step, const Metrics& metrics, Mirroring* mirroring) {
  // The uploader may have evicted the checkpoint since this catalog was read.
  if (mirroring) {
    catalog.forget_vanished();
    catalog.reload_mirror();
  }
  const Item* item = sound_at_step(catalog, step);
  try {
    if (item) record_metrics(catalog, std::string(item->name()), metrics);
  } catch (const Error& error) {
    // The uploader may also have evicted it while this call waited for the store lock.
    if (error.code() != ErrorCode::not_found || !mirroring) throw;
    catalog.reload_mirror();
    item = nullptr;
  }
  if (!item && !(mirroring && record_elsewhere(catalog, step, metrics))) return false;
  if (mirroring) mirroring->note_change();
  return true;
}

bool has_checkpoint_at(const Catalog& catalog, std::int64_t step) {
  return sound_at_step(catalog, step) ||
         std::ranges::count(catalog.live_elsewhere(), step, &MirroredCheckpoint::step) > 0;
}

// Puts metrics that have no checkpoint into the event log, and returns the text for a warning.
std::string log_metrics(const Context& context, std::int64_t step, const Metrics& metrics) {
  std::string detail = fmt::format("step {}, with no checkpoint:", step);
  for (const auto& [name, value] : metrics) detail += fmt::format(" {}={}", name, value);
  note_event(context, "recorded", "", detail);
  return detail;
}

}  // namespace

// Returns false if the step has no sound checkpoint.
bool Recorder::attach(std::int64_t step, const Metrics& metrics) {
  return saver_.publisher().with_writer([&](StoreWriter& writer) {
    if (!record_at_step(writer.catalog(), step, metrics, saver_.mirroring())) return false;
    writer.prune();
    return true;
  });
}

// The metrics are attached before the prune that follows the save, so that the prune keeps a new best.
void Recorder::attach_after_save(std::int64_t step, const Metrics& metrics) {
  const bool is_past = step < position_.at()->step;
  const bool is_held = !is_past && offered_;
  saver_.after_save(
      [=, &context = context_, mirroring = saver_.mirroring()](StoreWriter& writer, bool is_committed) {
        const bool is_recorded =
            (is_past || is_committed) && record_at_step(writer.catalog(), step, metrics, mirroring);
        if (!is_recorded && !is_held)
          context.log.warn("record could not attach its metrics, and has only logged {}",
                           log_metrics(context, step, metrics));
      });
}

void Recorder::hold(const Metrics& metrics) {
  Held& held = held_ ? *held_ : held_.emplace(Held{});
  for (const auto& [name, value] : metrics) held.metrics[name] = value;
}

bool Recorder::do_all_ranks_record(const Round& round) const {
  if (team_.is_alone()) return true;
  const bool did_before = team_.messages().peek(recording_key) == Value(last_round_.key);
  Backoff backoff(did_before ? long_wait_seconds : short_wait_seconds, team_.size());
  while (team_.messages().peek(recording_key) != Value(round.key)) {
    if (!backoff.pause()) return false;
  }
  return true;
}

void Recorder::record_on_past_step(std::int64_t step, const Metrics& metrics, const Hooks& hooks) {
  if (may_wait()) {
    hooks.wait_for_save();
    if (!team_.is_leader() || attach(step, metrics)) return;
  } else if (!team_.is_leader()) {
    return;
  } else if (has_checkpoint_at(catalog_for_reading(context_), step)) {
    return attach_after_save(step, metrics);
  }
  fail(ErrorCode::not_found, "step {} has no checkpoint to record on, and training has moved on", step);
}

Recorder::Save Recorder::choose_save(const Round& round, const Metrics& metrics, StateChanges changes,
                                     const Hooks& hooks) {
  const Progress& at = *position_.at();
  if (changes.has_other_weights && is_offer_open()) {
    log_without_shards(at.step, metrics);
    return Save::under_way;
  }
  if (!changes.has_other_weights && !may_wait()) {
    if (offered_) hold(metrics);
    if (!offered_ || offered_->at.step == at.step) attach_after_save(at.step, metrics);
    return Save::under_way;
  }
  hooks.wait_for_save();

  // A checkpoint at this step that an earlier start left, and that was not resumed, has other weights.
  const bool is_saved = position_.is_step_saved(at.step) || (held_ && held_->is_saved_by_leader);
  if (is_saved && !changes.has_other_weights && attach(at.step, metrics)) {
    if (held_) held_->metrics.insert(metrics.begin(), metrics.end());
    return Save::none;
  }
  if (do_all_ranks_record(round)) return Save::by_all_ranks;

  hold(metrics);
  // If an epoch is about to start, all ranks save then. Otherwise rank 0 saves what it has, which is enough
  // to keep the best weights unless they are sharded. Weights that were swapped in may be gone by then.
  const bool can_wait = !changes.is_mid_step && !changes.has_other_weights;
  if (starts_epochs_ && at.batch_index == 0 && can_wait) return Save::none;
  return hooks.has_shards() ? Save::offered : Save::by_leader;
}

Recorder::Save Recorder::record(const Metrics& metrics, StateChanges changes, const Hooks& hooks) {
  const std::int64_t step = position_.at()->step;
  const Round round = team_.next_round("record", step, fmt::format("to record on step {}", step));
  if (team_.rank() == 1) team_.messages().post(recording_key, round.key);
  const Value choice =
      team_.decide(round, [&] { return static_cast<int>(choose_save(round, metrics, changes, hooks)); });
  last_round_ = round;
  const auto save = static_cast<Save>(choice.as<std::int64_t>());
  if (team_.is_leader() || save == Save::under_way) return save;
  hooks.wait_for_save();
  return save == Save::by_leader ? Save::none : save;
}

void Recorder::save_as_offered(const std::function<void(SaveRequest::Offer)>& save) {
  const Round round = last_round_.phase("save");
  if (!team_.is_leader()) {
    SaveOffer::take(team_, round);
    save({round});
    position_.note_saved(true);
    return;
  }
  const auto offer = std::make_shared<SaveOffer>(team_, round, calls_.count());
  save({round, [offer] { return offer->wait() == SaveOffer::Answer::taken; }});
  position_.note_saved(false);
  offered_ = {offer, *position_.at()};
}

void Recorder::note_joint_call() {
  calls_.add();
  if (offered_) offered_->offer->limit_to(team_.timeout_seconds());
  settle_offer();
}

bool Recorder::is_offer_open() {
  return offered_ && offered_->offer->calls() == calls_.count() &&
         offered_->offer->ask() == SaveOffer::Answer::none;
}

void Recorder::settle_offer() {
  if (!offered_ || offered_->offer->answer() == SaveOffer::Answer::none) return;
  const Offered offered = *std::exchange(offered_, std::nullopt);
  if (offered.offer->answer() == SaveOffer::Answer::taken) {
    position_.note_saved_by_all_at(offered.at);
    if (!offered.left_metrics) forget_held();
  } else if (offered.left_metrics) {
    log_without_shards(offered.at.step, *offered.left_metrics);
  }
}

void Recorder::wait_for_answer(double seconds) {
  if (!offered_) return;
  offered_->offer->limit_to(seconds);
  offered_->offer->wait();
  settle_offer();
}

void Recorder::log_without_shards(std::int64_t step, const Metrics& metrics) const {
  context_.log.warn("rank 0 can't save shards alone, so it has only logged {}; call record on every rank",
                    log_metrics(context_, step, metrics));
}

void Recorder::leave_step(std::int64_t step) {
  auto held = std::exchange(held_, std::nullopt);
  if (!held || held->is_saved_by_leader) return;
  if (offered_ && offered_->at.step == step) {
    offered_->left_metrics = std::move(held->metrics);
  } else {
    log_without_shards(step, held->metrics);
  }
}

}  // namespace ckpt::internal
