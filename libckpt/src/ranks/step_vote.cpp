#include "ranks/step_vote.hpp"

#include <fmt/format.h>

#include <utility>

#include "ranks/message.hpp"

namespace ckpt::internal {
namespace {

void add_wish(Wish& to, const Wish& more, const std::string& prefix = "") {
  for (const auto reason : {&Wish::save, &Wish::alarm, &Wish::stop}) {
    if ((to.*reason).empty() && !(more.*reason).empty())
      to.*reason = (reason == &Wish::save ? "" : prefix) + more.*reason;
  }
  to.shrink |= more.shrink;
  if (more.major_every) to.major_every = more.major_every;
}

void drop_granted(Wish& waiting, const Wish& granted) {
  if (!granted.alarm.empty()) waiting.alarm.clear(), waiting.shrink = false;
  if (!granted.stop.empty()) waiting.stop.clear();
  if (!granted.save.empty()) waiting.save.clear();
  if (granted.major_every) waiting.major_every.reset();
}

Value ballot_of(std::int64_t step, const Wish& wish) {
  return List{step, wish.save, wish.alarm, wish.stop, wish.shrink, wish.major_every.value_or(-1)};
}

std::pair<std::int64_t, Wish> read_ballot(const Value& ballot) {
  const List& it = ballot.as<List>();
  Wish wish{it.at(1).as<std::string>(), it.at(2).as<std::string>(), it.at(3).as<std::string>(),
            it.at(4).as<bool>()};
  if (it.at(5).as<std::int64_t>() >= 0) wish.major_every = it.at(5).as<std::int64_t>();
  return {it.at(0).as<std::int64_t>(), std::move(wish)};
}

Value count_ballots(const List& ballots) {
  std::int64_t step = 0;
  Wish all;
  for (std::size_t rank = 0; rank < ballots.size(); ++rank) {
    const auto [first_open, wish] = read_ballot(ballots[rank]);
    step = std::max(step, first_open);
    add_wish(all, wish, fmt::format("rank {}: ", rank));
  }
  return ballot_of(step, all);
}

}  // namespace

StepVote::StepVote(Team& team) : team_(team), thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void StepVote::restart(std::int64_t step) {
  const std::scoped_lock guard(mutex_);
  first_open_step_ = step + 1;
}

Wish StepVote::settle(std::int64_t step, const Wish& own) {
  std::unique_lock guard(mutex_);
  first_open_step_ = std::max(first_open_step_, step);
  add_wish(waiting_, own);
  if (waiting_ != Wish{} && !decision_ && !failure_) {
    is_voting_ = true;
    changed_.notify_all();
  }
  changed_.wait(guard, [this] { return !is_voting_; });
  first_open_step_ = step + 1;
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  if (!decision_ || step < decision_->step) return {};
  const Wish granted = std::exchange(decision_, std::nullopt)->wish;
  drop_granted(waiting_, granted);
  return granted;
}

void StepVote::hold_vote(const Meeting& meeting, std::unique_lock<std::mutex>& guard) {
  is_voting_ = true;
  const Value ballot = ballot_of(first_open_step_, waiting_);
  guard.unlock();
  std::exception_ptr thrown;
  const Value result = outcome_of(
      [&] {
        team_.board().post(meeting.about("call").key, true);
        if (!team_.leads()) {
          team_.report(meeting, ballot);
          return team_.hear(meeting);
        }
        // Not announced, since a save may clear those away before every thread has read this one.
        std::exception_ptr failed;
        const Value count = outcome_of([&] { return count_ballots(team_.gather(meeting, ballot)); }, failed);
        team_.board().post(meeting.key, count);
        return throw_if_failure(count);
      },
      thrown);
  guard.lock();
  failure_ = thrown;
  if (!thrown) {
    auto [step, wish] = read_ballot(result);
    decision_ = {step, std::move(wish)};
  }
  is_voting_ = false;
  changed_.notify_all();
}

// A vote waits until the trainer has acted on the one before, so that all act on each at the same step.
void StepVote::watch(const std::stop_token& stop) {
  const std::chrono::duration<double> interval(std::max(0.05, 0.00025 * team_.size()));
  const auto meeting_for = [this](int round) {
    return Meeting{fmt::format("vote/{}", round), "to agree on a step to save", team_.timeout_seconds()};
  };
  bool has_store = true;
  std::unique_lock guard(mutex_);
  for (int round = 0;;) {
    const bool is_asked = changed_.wait_for(guard, stop, interval, [this] { return is_voting_; });
    if (stop.stop_requested()) return;
    bool is_called = false;
    if (!is_asked && has_store && !decision_) {
      guard.unlock();
      try {
        is_called = team_.board().peek(meeting_for(round).about("call").key).has_value();
      } catch (...) {
        has_store = false;  // the next save says so
      }
      guard.lock();
    }
    if (is_asked || is_called) hold_vote(meeting_for(round++), guard);
  }
}

}  // namespace ckpt::internal
