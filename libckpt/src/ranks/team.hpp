#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "pipeline/partition.hpp"
#include "ranks/message_store.hpp"

namespace ckpt::internal {

// Returns "rank 2", or "ranks 1, 2 and 5".
std::string rank_list(const std::vector<int>& ranks);

// One exchange of messages between the ranks. Every rank derives the same key for it.
struct Round {
  std::string key;
  std::string purpose;  // Completes an error message, as in "to save step 100".
  double timeout_seconds = 0;

  // Returns a round for one phase of this one.
  Round phase(std::string_view name) const {
    return {key + "/" + std::string(name), purpose, timeout_seconds};
  }
};

// The ranks of one start of a job. Rank 0 is the leader, and the others are its followers. A single process
// is a team of one: it needs no connection, and each exchange returns its own answer at once.
//
// Invariant: every key carries a nonce of this start, so a message from an earlier start is never read. A
// wait that fails throws ErrorCode::rank_lost and names the rank. Any thread may send and receive, but only
// the training thread may call connect(), next_round() and restart_rounds().
class Team {
 public:
  Team() = default;
  Team(Partition partition, double timeout_seconds)
      : partition_(partition), timeout_seconds_(timeout_seconds) {}
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() { disconnect(); }

  // Returns once all ranks have called it.
  void connect(const std::shared_ptr<Ranks>& ranks);

  const Partition& partition() const { return partition_; }
  int rank() const { return partition_.rank; }
  int size() const { return partition_.world_size; }
  bool is_leader() const { return rank() == 0; }
  bool is_alone() const { return size() == 1; }
  double timeout_seconds() const { return timeout_seconds_; }
  std::int64_t collectives() const { return ranks_ ? ranks_->collectives() : 0; }
  const MessageStore& messages() const { return *messages_; }  // Only after connect().

  bool has_left(int rank) const;  // Only after connect().

  // Call this often during a long download, from any thread. As long as any rank does, no wait times out.
  void note_busy() const;

  // Rounds are numbered by kind and step, so a round that one rank misses does not shift the later ones.
  Round next_round(const std::string& kind, std::int64_t step, std::string purpose);
  // A resume calls this, because steps may then come a second time.
  void restart_rounds() { ++generation_; }

  // Followers send, and the leader gathers a list by rank.
  void send(const Round& round, const Value& message) const;
  List gather(const Round& round, Value own) const;

  // The leader broadcasts, and followers receive. A failure that was broadcast is thrown by receive().
  void broadcast(const Round& round, const Value& message);
  Value receive(const Round& round) const;

  // The leader runs `choose`, and every rank gets what it returns or throws.
  Value decide(const Round& round, const std::function<Value()>& choose);

  // Like decide(), for a yes or a no. Throws ErrorCode::invalid_state on a rank that is at another step.
  bool decide_at_step(const std::string& kind, std::int64_t step, const std::function<bool()>& choose);

  // Every rank runs `own`, and gets what the leader combines from the results. A failure is thrown on all.
  Value all_reduce(const Round& round, const std::function<Value()>& own,
                   const std::function<Value(const List&)>& combine);

  // Returns once every rank has run `check`. A failure is thrown on all.
  void barrier(const Round& round, const std::function<void()>& check = [] {});

  // Returns the keys broadcast since the last call. The leader erases them once all ranks have read them.
  std::vector<std::string> take_broadcast_keys();

 private:
  void disconnect() noexcept;
  bool is_any_busy(std::optional<Value>& last_heartbeat) const;
  void invite(const MessageStore& lobby, const std::shared_ptr<Ranks>& ranks);
  void accept_invitation(const MessageStore& lobby, const std::shared_ptr<Ranks>& ranks);

  Partition partition_;
  double timeout_seconds_ = 0;
  std::shared_ptr<Ranks> ranks_;  // Set once all ranks are connected.
  std::optional<MessageStore> messages_;
  std::map<std::string, std::pair<std::int64_t, int>> counts_;  // By kind: the last step, and its rounds.
  int generation_ = 0;
  mutable std::atomic<double> last_busy_ = 0;

  std::mutex mutex_;  // Guards `broadcast_keys_`.
  std::vector<std::string> broadcast_keys_;
};

}  // namespace ckpt::internal
