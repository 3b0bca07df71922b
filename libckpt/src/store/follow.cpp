#include "store/follow.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>

#include "base/names.hpp"
#include "events/event.hpp"
#include "store/mirror_record.hpp"

namespace ckpt::internal {
namespace {

// The pause after each poll is ten times as long as the poll took, so that a slow mirror is not kept busy.
constexpr double shortest_pause_seconds = 0.1, pause_factor = 10, longest_pause_seconds = 10;

}  // namespace

Follower::Follower(std::shared_ptr<const Backend> backend, Reopen reopen, FollowOptions options)
    : backend_(std::move(backend)), reopen_(std::move(reopen)), options_(options) {
  if (backend_->keeps_events()) {
    events_ = backend_->events();
    events_();
  }
  // With no shared disk, or after an eviction, checkpoints are only in the mirror.
  std::vector<CheckpointInfo> old;
  for (const MirroredCheckpoint& it : backend_->live_elsewhere())
    old.push_back({.id = it.id, .step = it.step});
  std::ranges::move(backend_->list(false), std::back_inserter(old));
  std::ranges::stable_sort(old, {}, &CheckpointInfo::step);
  const auto newest = std::find_if(old.rbegin(), old.rend(),
                                   [](const CheckpointInfo& it) { return it.status == Status::ok; });
  for (const CheckpointInfo& info : old) {
    if (options_.after ? info.step > *options_.after : newest != old.rend() && &info == &*newest) {
      waiting_.push_back(info.id);
    } else {
      seen_.insert(seen_as(info));
    }
  }
}

Follower::Seen Follower::seen_as(const CheckpointInfo& info) {
  return {info.id, info.metadata ? info.metadata->timestamp : Timestamp{}};
}

bool Follower::is_trainer_gone() {
  const Liveness trainer = backend_->liveness(default_stall_timeout);
  const bool has_not_begun = !trainer.has_trainer && seen_.empty() && backend_->list(false).empty();
  if (auto foreign = has_not_begun ? reopen_() : nullptr) {
    backend_ = std::move(foreign);
    events_ = {};
  }
  if (has_not_begun || trainer.is_alive() || trainer.will_restart) {
    gone_since_.reset();
    return false;
  }
  const double wait = trainer.state == RunState::finished ? 0 : options_.wait_seconds;
  if (!gone_since_) gone_since_ = steady_seconds();
  return steady_seconds() - *gone_since_ >= wait;
}

// Queues the new checkpoints from both the listing and the event log. Only the log names those that were
// saved and pruned between two polls, and only the listing has those whose event is missing. The listing is
// read first, so a listed checkpoint that is not logged yet is newer than the logged ones.
void Follower::look() {
  const double start = steady_seconds();
  was_last_look_ = is_trainer_gone();
  const std::vector<CheckpointInfo> listed = backend_->list(false);
  std::vector<std::string> logged;
  for (const Json& event : events_ ? events_() : std::vector<Json>()) {
    if (text_in(event, "event") == "saved") logged.push_back(text_in(event, "id"));
  }
  const auto add = [&](const std::string& id) {
    if (std::ranges::count(waiting_, id) == 0) waiting_.push_back(id);
  };
  for (const CheckpointInfo& info : listed) {
    if (seen_.contains(seen_as(info))) continue;
    const auto announced = std::ranges::find(logged, info.id);
    const auto is_later = [&](const std::string& id) { return step_in_name(id) >= info.step; };
    const auto end = announced != logged.end() ? announced : std::ranges::find_if(logged, is_later);
    std::for_each(logged.begin(), end, add);
    add(info.id);
  }
  std::ranges::for_each(logged, add);
  pause_seconds_ =
      std::clamp(pause_factor * (steady_seconds() - start), shortest_pause_seconds, longest_pause_seconds);
}

bool Follower::is_on_its_way(const std::string& id) const {
  return std::ranges::any_of(backend_->live_elsewhere(), [&](const MirroredCheckpoint& it) {
    return it.id == id && it.place == MirroredCheckpoint::Place::parts;
  });
}

std::optional<Checkpoint> Follower::open_next(std::vector<std::string>& missed) {
  for (; !waiting_.empty(); waiting_.pop_front()) {
    const std::string id = waiting_.front();
    if (!was_last_look_ && is_on_its_way(id)) break;
    try {
      const CheckpointInfo info = backend_->find(id);
      const bool is_new =
          info.live && !seen_.contains(seen_as(info)) && (!options_.after || info.step > *options_.after);
      std::optional<Checkpoint> checkpoint;
      if (is_new && info.status == Status::ok) checkpoint = backend_->open(id);
      if (info.live) seen_.insert(seen_as(info));
      if (checkpoint) {
        waiting_.pop_front();
        return checkpoint;
      }
      if (is_new && info.status != Status::incomplete)
        backend_->context.log.warn("follow() skips {}, because it is {}: {}", id, name_of(info.status),
                                   info.problem);
      if (info.status == Status::incomplete) fail(ErrorCode::not_found, "it is being deleted");
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found && error.code() != ErrorCode::invalid_state) throw;
      const auto same_id = seen_.lower_bound({id, Timestamp{}});
      const bool is_wanted =
          !options_.after || step_in_name(id).value_or(*options_.after + 1) > *options_.after;
      if (is_wanted && (same_id == seen_.end() || same_id->first != id)) missed.push_back(id);
      seen_.emplace(id, Timestamp{});  // The log may name it once more.
    }
  }
  return std::nullopt;
}

std::optional<Checkpoint> Follower::poll() {
  std::vector<std::string> missed;
  std::optional<Checkpoint> next = open_next(missed);
  if (!next) {
    look();
    next = open_next(missed);
    has_ended_ = !next && was_last_look_;
  }
  if (!missed.empty()) {
    backend_->context.log.warn(
        "follow() was too slow for {}, which the run's policy has deleted; a larger keep_last leaves more "
        "time",
        fmt::join(missed, ", "));
  }
  return next;
}

}  // namespace ckpt::internal
