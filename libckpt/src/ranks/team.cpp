#include "ranks/team.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "formats/fail.hpp"
#include "fs/files.hpp"
#include "ranks/backoff.hpp"
#include "ranks/message.hpp"

namespace ckpt::internal {
namespace {

constexpr double disconnect_seconds = 2;
constexpr const char* joining = "to open the run (every rank needs a Manager, unless `distributed` is off)";

std::string key_of(const std::string& key, int rank) { return fmt::format("{}/{}", key, rank); }
std::string prefix_for(const std::string& nonce) { return "ckpt/" + nonce; }

[[noreturn]] void fail_late(const std::vector<int>& ranks, const std::string& purpose, double seconds) {
  fail(ErrorCode::rank_lost, "{} did not answer within {:g} s, and {} needed {}", rank_list(ranks), seconds,
       ranks.size() == 1 ? "is" : "are", purpose);
}

[[noreturn]] void fail_gone(int rank, const std::string& purpose) {
  fail(ErrorCode::rank_lost, "rank {} has left the run, and is needed {}", rank, purpose);
}

}  // namespace

std::string rank_list(const std::vector<int>& ranks) {
  constexpr std::size_t most_named = 8;
  if (ranks.size() == 1) return fmt::format("rank {}", ranks[0]);
  const std::size_t named = std::min(ranks.size() - 1, most_named);
  return fmt::format("ranks {} and {}", fmt::join(std::span(ranks).first(named), ", "),
                     named + 1 == ranks.size() ? std::to_string(ranks.back())
                                               : fmt::format("{} more", ranks.size() - named));
}

void Team::connect(const std::shared_ptr<Ranks>& ranks) {
  disconnect();
  const MessageStore lobby(ranks, "ckpt");
  if (is_leader()) {
    invite(lobby, ranks);
  } else {
    accept_invitation(lobby, ranks);
  }
  ranks_ = ranks;
}

// The leader posts a new nonce. Each follower answers under it with a random token, and trusts the nonce only
// once that token has come back, because the invitation that it saw may be left from an earlier start.
void Team::invite(const MessageStore& lobby, const std::shared_ptr<Ranks>& ranks) {
  const std::string nonce = random_hex();
  lobby.post("invitation", nonce);
  messages_.emplace(ranks, prefix_for(nonce));
  const List tokens = gather({"hello", joining, timeout_seconds_}, {});
  for (int rank = 1; rank < size(); ++rank)
    messages_->post(key_of("welcome", rank), tokens[static_cast<std::size_t>(rank)]);
}

void Team::accept_invitation(const MessageStore& lobby, const std::shared_ptr<Ranks>& ranks) {
  const Value token = random_hex();
  std::string nonce;
  Backoff backoff(2 * timeout_seconds_, size());
  do {
    // The invitation is read first, because the leader may welcome this rank and then invite for another run.
    const std::optional<Value> newest = lobby.peek("invitation");
    if (messages_ && messages_->take(key_of("welcome", rank())) == token) return;
    if (!newest || newest->as<std::string>() == nonce) continue;
    nonce = newest->as<std::string>();
    messages_.emplace(ranks, prefix_for(nonce)).post(key_of("hello", rank()), token);
  } while (backoff.pause());
  fail_late({0}, joining, 2 * timeout_seconds_);
}

// Rank 0 may host the key-value store, so it stays a moment while the others read its last message.
void Team::disconnect() noexcept {
  try {
    if (ranks_) {
      messages_->post(key_of("left", rank()), true);
      Backoff backoff(disconnect_seconds, size());
      for (int rank = 1; is_leader() && rank < size(); ++rank) {
        while (!has_left(rank) && backoff.pause()) {
        }
        if (backoff.has_expired()) break;
      }
    }
  } catch (...) {
    // Ignored: if the key-value store is gone, no rank is waiting on it.
  }
  ranks_.reset();
  messages_.reset();
  counts_.clear();
}

bool Team::has_left(int rank) const { return messages_->peek(key_of("left", rank)).has_value(); }

void Team::note_busy() const {
  const double now = steady_seconds();
  if (!ranks_ || now < last_busy_ + timeout_seconds_ / 4) return;
  last_busy_ = now;
  messages_->post("busy", List{rank(), now});
}

bool Team::is_any_busy(std::optional<Value>& last_heartbeat) const {
  const std::optional<Value> heartbeat = messages_->peek("busy");
  return heartbeat != std::exchange(last_heartbeat, heartbeat);
}

Round Team::next_round(const std::string& kind, std::int64_t step, std::string purpose) {
  auto& [last_step, count] = counts_[kind];
  count = std::exchange(last_step, step) == step ? count + 1 : 1;
  return {fmt::format("{}/{}/{}/{}", generation_, kind, step, count), std::move(purpose), timeout_seconds_};
}

void Team::send(const Round& round, const Value& message) const {
  messages_->post(key_of(round.key, rank()), message);
}

List Team::gather(const Round& round, Value own) const {
  List gathered(static_cast<std::size_t>(size()));
  gathered[0] = std::move(own);
  std::vector<int> missing(gathered.size() - 1);
  std::iota(missing.begin(), missing.end(), 1);
  std::optional<Value> last_heartbeat;
  for (Backoff backoff(round.timeout_seconds, size());;) {
    std::erase_if(missing, [&](int rank) {
      const bool is_gone = backoff.has_waited_long() && has_left(rank);
      std::optional<Value> message = messages_->take(key_of(round.key, rank));
      if (!message && is_gone) fail_gone(rank, round.purpose);
      if (message) gathered[static_cast<std::size_t>(rank)] = std::move(*message);
      return message.has_value();
    });
    if (missing.empty()) return gathered;
    if (backoff.pause()) continue;
    if (!is_any_busy(last_heartbeat)) fail_late(missing, round.purpose, round.timeout_seconds);
    backoff = Backoff(round.timeout_seconds, size());
  }
}

void Team::broadcast(const Round& round, const Value& message) {
  if (is_alone()) return;
  try {
    messages_->post(round.key, message);
  } catch (const Error&) {
    // The decision stands, and it may be a commit. The followers notice by themselves that the store is gone.
    return;
  }
  const std::scoped_lock guard(mutex_);
  broadcast_keys_.push_back(round.key);
}

// A follower waits twice as long as the leader, so that the leader can say which rank is late.
Value Team::receive(const Round& round) const {
  std::optional<Value> last_heartbeat;
  for (Backoff backoff(2 * round.timeout_seconds, size());;) {
    const bool is_gone = backoff.has_waited_long() && has_left(0);
    if (const auto message = messages_->peek(round.key)) return throw_if_failure(*message);
    if (is_gone) fail_gone(0, round.purpose);
    if (backoff.pause()) continue;
    if (!is_any_busy(last_heartbeat)) fail_late({0}, round.purpose, 2 * round.timeout_seconds);
    backoff = Backoff(2 * round.timeout_seconds, size());
  }
}

Value Team::decide(const Round& round, const std::function<Value()>& choose) {
  if (!is_leader()) return receive(round);
  const Outcome choice = outcome_of(choose);
  broadcast(round, choice.message);
  choice.rethrow();
  return choice.message;
}

bool Team::decide_at_step(const std::string& kind, std::int64_t step, const std::function<bool()>& choose) {
  // The key leaves out the step, so that a rank at another step finds out at once instead of timing out.
  const Round round = next_round(kind, 0, fmt::format("to go on from step {}", step));
  const List choice = decide(round, [&] { return List{step, choose()}; }).as<List>();
  if (choice.at(0) != Value(step)) {
    fail(ErrorCode::invalid_state,
         "rank {} is at step {} and rank 0 at step {}; all ranks must take the same steps", rank(), step,
         describe(choice.at(0)));
  }
  return choice.at(1).as<bool>();
}

Value Team::all_reduce(const Round& round, const std::function<Value()>& own,
                       const std::function<Value(const List&)>& combine) {
  const Outcome outcome = outcome_of(own);
  try {
    if (!is_leader()) send(round, outcome.message);
    return decide(round, [&] {
      const List gathered = gather(round, outcome.message);
      throw_first_failure(gathered);
      return combine(gathered);
    });
  } catch (const Error&) {
    outcome.rethrow();  // This rank's own exception says more than its echo from the leader.
    throw;
  }
}

void Team::barrier(const Round& round, const std::function<void()>& check) {
  const auto own = [&] {
    check();
    return Value();
  };
  all_reduce(round, own, [](const List& /*results*/) { return Value(); });
}

std::vector<std::string> Team::take_broadcast_keys() {
  const std::scoped_lock guard(mutex_);
  return std::exchange(broadcast_keys_, {});
}

}  // namespace ckpt::internal
