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
  for (const auto flag :
       {&Proposal::shrink, &Proposal::grow, &Proposal::is_ordered, &Proposal::major, &Proposal::rewind})
    to.*flag |= more.*flag;
  if (more.major_every) to.major_every = more.major_every;
}

void drop_granted(Proposal& waiting, const Proposal& granted) {
  if (!granted.alarm.empty()) {
    waiting.alarm.clear();
    waiting.shrink = false;
  }
  if (!granted.stop.empty()) waiting.stop.clear();
  if (!granted.save.empty()) waiting.save.clear();
  for (const auto flag : {&Proposal::grow, &Proposal::is_ordered, &Proposal::major, &Proposal::rewind})
    waiting.*flag &= !(granted.*flag);
  if (granted.major_every) waiting.major_every.reset();
}

// One rank's answer, or the result of all.
struct Ballot {
  std::int64_t step = 0;
  std::int64_t restarts = 0;
  bool has_room = true;
  Proposal proposal{};
};

Value encode(const Ballot& ballot) {
  const Proposal& it = ballot.proposal;
  return List{ballot.step,   ballot.restarts, ballot.has_room,
              it.save,       it.alarm,        it.stop,
              it.shrink,     it.grow,         it.major_every.value_or(-1),
              it.is_ordered, it.major,        it.rewind};
}

Ballot read_ballot(const Value& message) {
  const List& it = message.as<List>();
  Proposal proposal{it.at(3).as<std::string>(), it.at(4).as<std::string>(), it.at(5).as<std::string>(),
                    it.at(6).as<bool>(), it.at(7).as<bool>()};
  if (it.at(8).as<std::int64_t>() >= 0) proposal.major_every = it.at(8).as<std::int64_t>();
  proposal.is_ordered = it.at(9).as<bool>();
  proposal.major = it.at(10).as<bool>();
  proposal.rewind = it.at(11).as<bool>();
  return {it.at(0).as<std::int64_t>(), it.at(1).as<std::int64_t>(), it.at(2).as<bool>(), std::move(proposal)};
}

Value count_ballots(const List& ballots) {
  Ballot all{.restarts = INT64_MAX};
  for (std::size_t rank = 0; rank < ballots.size(); ++rank) {
    const Ballot ballot = read_ballot(ballots[rank]);
    all.step = std::max(all.step, ballot.step);
    all.restarts = std::min(all.restarts, ballot.restarts);
    all.has_room &= ballot.has_room;
    merge_into(all.proposal, ballot.proposal, fmt::format("rank {}: ", rank));
  }
  all.proposal.grow &= all.has_room && all.proposal.alarm.empty();
  return encode(all);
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
  ++restarts_;
  waiting_ = {};
  decision_.reset();
}

Proposal StepVote::settle(std::int64_t step, const Proposal& own, bool has_room) {
  if (team_.is_alone()) return own;
  std::unique_lock guard(mutex_);
  first_open_step_ = std::max(first_open_step_, step);
  has_room_ = has_room;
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
  const Value ballot = encode({first_open_step_, restarts_, has_room_, waiting_});
  waiting_.grow = false;  // If another rank refuses, this one asks again only after its next wait.
  guard.unlock();
  const Outcome result = outcome_of([&] { return exchange_ballots(team_, round, ballot); });
  guard.lock();
  failure_ = result.thrown;
  if (!failure_) {
    // A rank that has answered before its restart drops the result there, so the others must drop it too.
    Ballot all = read_ballot(result.message);
    if (all.restarts == restarts_) decision_ = {all.step, std::move(all.proposal)};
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
