#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "ranks/board.hpp"

namespace ckpt::internal {

// One occasion on which the ranks talk. Every rank derives the same key for it.
struct Meeting {
  std::string key;
  std::string purpose;  // "to save step 100"
  double timeout_seconds = 0;

  Meeting about(std::string_view topic) const {
    return {key + "/" + std::string(topic), purpose, timeout_seconds};
  }
};

// "rank 2", "ranks 1, 2 and 5"
std::string rank_list(const std::vector<int>& ranks);

// The ranks of one start of a job, with rank 0 in the lead. All keys carry a nonce of this start, so nothing
// that an earlier one left, or still sends, is ever read. A wait that fails throws ErrorCode::rank_lost and
// names the rank. Safe for many threads, but for meeting() and begin_again().
class Team {
 public:
  // Returns once all ranks are there.
  Team(const std::shared_ptr<Ranks>& ranks, double timeout_seconds);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool leads() const { return rank_ == 0; }
  double timeout_seconds() const { return timeout_seconds_; }
  std::int64_t collectives() const { return ranks_->collectives(); }
  const Board& board() const { return board_; }

  // The next of its kind at this step. So a meeting that a rank has missed does not shift the later ones.
  Meeting meeting(const std::string& kind, std::int64_t step, std::string purpose);
  void begin_again() { ++generation_; }  // steps may now come a second time

  // From the others to the leader. The list is by rank.
  void report(const Meeting& meeting, const Value& message) const;
  List gather(const Meeting& meeting, Value own) const;

  // From the leader to the others. hear() throws a failure that was announced.
  void announce(const Meeting& meeting, const Value& message);
  Value hear(const Meeting& meeting) const;

  // The leader runs `choose`; every rank gets what it returns or throws.
  Value decide(const Meeting& meeting, const std::function<Value()>& choose);

  // Both ways. The failure of any rank is thrown on all.
  Value agree(const Meeting& meeting, const std::function<Value()>& own,
              const std::function<Value(const List&)>& combine);

  // For the leader to clear away, once all ranks are known to be past them.
  std::vector<std::string> take_announced();

 private:
  std::string invite();
  std::string accept_invitation();
  bool has_left(int rank) const;

  std::shared_ptr<Ranks> ranks_;
  int rank_;
  int size_;
  double timeout_seconds_;
  Board board_;

  std::map<std::string, std::pair<std::int64_t, int>> counts_;  // by kind: the step, and how many there
  int generation_ = 0;

  std::mutex mutex_;
  std::vector<std::string> announced_;
};

}  // namespace ckpt::internal
