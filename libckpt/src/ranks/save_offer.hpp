#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <mutex>
#include <thread>

#include "ranks/team.hpp"

// Rank 0 can't tell a record() that the other ranks will reach late from one that they never make. So it
// offers a save and goes on. Rank 1 answers for all followers: it takes the offer in its own record(), or
// declines by getting to the next call that all ranks make.
namespace ckpt::internal {

// Counts the Manager's calls that all ranks must make. On rank 1 a thread posts the count, so that an
// ordinary step sends no message.
class JointCalls {
 public:
  // The team must be connected.
  void start_posting(const Team& team);

  void add() { ++count_; }
  std::int64_t count() const { return count_; }

 private:
  std::atomic<std::int64_t> count_ = 0;
  std::jthread thread_;  // Declared last, so that it stops before the count is destroyed.
};

// The leader's side of one offer. Any thread may use it.
//
// Invariant: once the answer is `taken` or `declined`, it stays so.
class SaveOffer {
 public:
  enum class Answer : std::uint8_t { none, taken, declined };

  // `calls` is the leader's count of joint calls so far.
  SaveOffer(const Team& team, Round round, std::int64_t calls)
      : team_(team), round_(std::move(round)), calls_(calls) {}

  // A follower calls this before it saves its part.
  static void take(const Team& team, const Round& round);

  std::int64_t calls() const { return calls_; }

  // Returns the answer as far as it is known. Only ask() looks for a new one.
  Answer answer() const { return answer_; }
  Answer ask();
  Answer wait();

  // If there is no answer after this long, the offer counts as declined. An earlier limit stays.
  void limit_to(double seconds);

 private:
  const Team& team_;
  Round round_;
  std::int64_t calls_;
  std::atomic<double> deadline_ = std::numeric_limits<double>::infinity();
  std::atomic<Answer> answer_ = Answer::none;
  std::mutex mutex_;  // Lets one thread ask at a time.
};

}  // namespace ckpt::internal
