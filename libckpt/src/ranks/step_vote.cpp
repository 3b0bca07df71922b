#include "ranks/step_vote.hpp"

#include <fmt/format.h>

#include <utility>

#include "ranks/message.hpp"

namespace ckpt::internal {
namespace {

void merge_into(Proposal& to, const Proposal& more, const std::string& prefix = "") {
  for (const auto reason : {&Proposal::save, &Proposal::alarm, &Proposal::stop}) {
    if ((to.*reason).empty() && !(more.*reason).empty())
      to.*reason = (reason == &Proposal::save ? "" : prefix) + more.*reason;
  }
  to.shrink |= more.shrink;
  if (more.major_every) to.major_every = more.major_every;
}

void drop_granted(Proposal& waiting, const Proposal& granted) {
  if (!granted.alarm.empty()) {
    waiting.alarm.clear();
    waiting.shrink = false;
  }
  if (!granted.stop.empty()) waiting.stop.clear();
  if (!granted.save.empty()) waiting.save.clear();
  if (granted.major_every) waiting.major_every.reset();
}

Value ballot_of(std::int64_t step, const Proposal& proposal) {
  return List{step,          proposal.save,   proposal.alarm,
              proposal.stop, proposal.shrink, proposal.major_every.value_or(-1)};
}

std::pair<std::int64_t, Proposal> read_ballot(const Value& ballot) {
  const List& it = ballot.as<List>();
  Proposal proposal{it.at(1).as<std::string>(), it.at(2).as<std::string>(), it.at(3).as<std::string>(),
                    it.at(4).as<bool>()};
  if (it.at(5).as<std::int64_t>() >= 0) proposal.major_every = it.at(5).as<std::int64_t>();
  return {it.at(0).as<std::int64_t>(), std::move(proposal)};
}

Value count_ballots(const List& ballots) {
  std::int64_t step = 0;
  Proposal all;
  for (std::size_t rank = 0; rank < ballots.size(); ++rank) {
    const auto [first_open, proposal] = read_ballot(ballots[rank]);
    step = std::max(step, first_open);
    merge_into(all, proposal, fmt::format("rank {}: ", rank));
  }
  return ballot_of(step, all);
}

Value exchange_ballots(Team& team, const Round& round, const Value& ballot) {
  team.messages().post(round.phase("call").key, true);
  if (!team.is_leader()) {
    team.send(round, ballot);
    return team.receive(round);
  }
  // The result is posted and not broadcast, because a save may erase broadcasts before every rank's thread
  // has read this one.
  const Value result = outcome_of([&] { return count_ballots(team.gather(round, ballot)); }).message;
  team.messages().post(round.key, result);
  return throw_if_failure(result);
}

}  // namespace

StepVote::StepVote(Team& team) : team_(team) {
  if (!team.is_alone()) thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void StepVote::restart(std::int64_t step) {
  const std::scoped_lock guard(mutex_);
  first_open_step_ = step + 1;
}

Proposal StepVote::settle(std::int64_t step, const Proposal& own) {
  if (team_.is_alone()) return own;
  std::unique_lock guard(mutex_);
  first_open_step_ = std::max(first_open_step_, step);
  merge_into(waiting_, own);
  if (waiting_ != Proposal{} && !decision_ && !failure_) {
    is_voting_ = true;
    changed_.notify_all();
  }
  changed_.wait(guard, [this] { return !is_voting_; });
  first_open_step_ = step + 1;
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  if (!decision_ || step < decision_->step) return {};
  const Proposal granted = std::exchange(decision_, std::nullopt)->proposal;
  drop_granted(waiting_, granted);
  return granted;
}

void StepVote::hold_vote(const Round& round, std::unique_lock<std::mutex>& guard) {
  is_voting_ = true;
  const Value ballot = ballot_of(first_open_step_, waiting_);
  guard.unlock();
  const Outcome result = outcome_of([&] { return exchange_ballots(team_, round, ballot); });
  guard.lock();
  failure_ = result.thrown;
  if (!failure_) {
    auto [step, proposal] = read_ballot(result.message);
    decision_ = {step, std::move(proposal)};
  }
  is_voting_ = false;
  changed_.notify_all();
}

// The thread joins no new vote until its trainer has acted on the last result, so that all ranks act on each
// result at the same step.
void StepVote::watch(const std::stop_token& stop) {
  const std::chrono::duration<double> interval(std::max(0.05, 0.00025 * team_.size()));
  const auto round_for = [this](int round) {
    return Round{fmt::format("vote/{}", round), "to agree on a step to save", team_.timeout_seconds()};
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
        is_called = team_.messages().peek(round_for(round).phase("call").key).has_value();
      } catch (...) {
        has_store = false;  // The next save reports the failure.
      }
      guard.lock();
    }
    if (is_asked || is_called) hold_vote(round_for(round++), guard);
  }
}

}  // namespace ckpt::internal
