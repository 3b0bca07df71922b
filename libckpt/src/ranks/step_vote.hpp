#pragma once

#include <condition_variable>
#include <exception>
#include <thread>

#include "ranks/team.hpp"

namespace ckpt::internal {

// What only one rank can know to be called for. A text is the reason, and empty if there is none.
struct Wish {
  std::string save{};
  std::string alarm{};
  std::string stop{};
  bool shrink = false;
  std::optional<std::int64_t> major_every{};

  bool operator==(const Wish&) const = default;
};

// Finds one step at which all ranks act on the wish of any of them, with no talk in ordinary steps.
//
// A thread on each rank looks out for a call to vote, and answers with the first step that its trainer has
// not yet passed. The highest wins. Until that is known, a trainer does not pass another step; and since the
// threads answer even while their trainers wait in a collective, nobody waits for a trainer.
class StepVote {
 public:
  explicit StepVote(Team& team);

  // At the end of each step. Returns what all ranks do at this one.
  Wish settle(std::int64_t step, const Wish& own);

  void restart(std::int64_t step);

 private:
  void watch(const std::stop_token& stop);
  void hold_vote(const Meeting& meeting, std::unique_lock<std::mutex>& guard);

  struct Decision {
    std::int64_t step;
    Wish wish;
  };

  Team& team_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::int64_t first_open_step_ = 0;
  Wish waiting_;
  bool is_voting_ = false;
  std::optional<Decision> decision_;
  std::exception_ptr failure_;
  std::jthread thread_;  // last, so that it stops before the rest goes
};

}  // namespace ckpt::internal
