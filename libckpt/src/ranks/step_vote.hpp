#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "ranks/team.hpp"

namespace ckpt::internal {

// What one rank asks all ranks to do, for a cause that only it can see. Each text gives the reason, and is
// empty if the rank does not ask for that.
struct Proposal {
  std::string save{};
  std::string alarm{};
  std::string stop{};
  bool shrink = false;  // Halve the micro-batch along with the alarm.
  bool grow = false;    // Raise the micro-batch size. This is granted only if every rank has room.
  std::optional<std::int64_t> major_every{};  // The leader has read this new value in the policy.
  bool is_ordered = false;                    // `ckpt save` has asked for a save.
  bool major = false;                         // That save is to be a major.
  bool rewind = false;

  bool operator==(const Proposal&) const = default;
};

// Finds one step at which all ranks act on a proposal of any of them. Ordinary steps send no message.
//
// A thread on each rank watches for a call to vote, and answers with the first step that its trainer has not
// yet passed. The highest answer wins. Invariant: a trainer passes no step between its rank's answer and the
// result. The threads answer even while their trainers wait in a collective, so a vote can't deadlock with
// one.
class StepVote {
 public:
  // A team of one starts no thread, and its proposals pass at once.
  explicit StepVote(Team& team);

  // Called at the end of each step. Returns what all ranks do at this step.
  Proposal settle(std::int64_t step, const Proposal& own, bool has_room = true);

  // All ranks call this at the end of a resume. It drops whatever was proposed or decided before, because
  // the step of that decision may now be far ahead.
  void restart(std::int64_t step);

 private:
  struct Decision {
    std::int64_t step;
    Proposal proposal;
  };

  void watch(const std::stop_token& stop);
  void hold_vote(const Round& round, std::unique_lock<std::mutex>& guard);

  Team& team_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::int64_t first_open_step_ = 0;
  std::int64_t restarts_ = 0;
  Proposal waiting_;
  bool has_room_ = false;
  bool is_voting_ = false;
  std::optional<Decision> decision_;
  std::exception_ptr failure_;
  std::jthread thread_;  // Declared last, so that it stops before the fields that it uses are destroyed.
};

}  // namespace ckpt::internal
