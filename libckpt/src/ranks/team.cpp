#include "ranks/team.hpp"

#include <fmt/ranges.h>

#include <numeric>
#include <span>
#include <utility>

#include "formats/fail.hpp"
#include "fs/files.hpp"
#include "ranks/message.hpp"
#include "ranks/patience.hpp"

namespace ckpt::internal {
namespace {

constexpr double farewell_seconds = 2;
constexpr const char* joining = "to open the run (every rank needs a Manager, unless `distributed` is off)";

std::string key_of(const std::string& key, int rank) { return fmt::format("{}/{}", key, rank); }
std::string prefix_for(const std::string& nonce) { return "ckpt/" + nonce; }

[[noreturn]] void fail_late(const std::vector<int>& ranks, const std::string& purpose, double seconds) {
  fail(ErrorCode::rank_lost, "{} did not answer within {:g} s, {}", rank_list(ranks), seconds, purpose);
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

Team::Team(const std::shared_ptr<Ranks>& ranks, double timeout_seconds)
    : ranks_(ranks),
      rank_(ranks->rank()),
      size_(ranks->world_size()),
      timeout_seconds_(timeout_seconds),
      board_(ranks, "ckpt") {
  board_ = Board(ranks, prefix_for(leads() ? invite() : accept_invitation()));
}

// Each rank answers with a random token, and believes a nonce only once its own token comes back under it.
std::string Team::invite() {
  std::string nonce = random_hex();
  board_.post("invitation", nonce);
  board_ = Board(ranks_, prefix_for(nonce));
  const List tokens = gather({"hello", joining, timeout_seconds_}, {});
  for (int rank = 1; rank < size_; ++rank)
    board_.post(key_of("welcome", rank), tokens[static_cast<std::size_t>(rank)]);
  return nonce;
}

std::string Team::accept_invitation() {
  const Value token = random_hex();
  std::string nonce;
  Patience patience(2 * timeout_seconds_, size_);
  do {
    // In this order, since the leader may welcome us and go on to invite for another run.
    const std::optional<Value> newest = board_.peek("invitation");
    if (!nonce.empty() && Board(ranks_, prefix_for(nonce)).take(key_of("welcome", rank_)) == token)
      return nonce;
    if (!newest || newest->as<std::string>() == nonce) continue;
    nonce = newest->as<std::string>();
    Board(ranks_, prefix_for(nonce)).post(key_of("hello", rank_), token);
  } while (patience.pause());
  fail_late({0}, joining, 2 * timeout_seconds_);
}

// Rank 0 may be the store's server, so it stays a moment for the others to read its last word.
Team::~Team() {
  try {
    board_.post(key_of("left", rank_), true);
    Patience patience(farewell_seconds, size_);
    for (int rank = 1; leads() && rank < size_; ++rank) {
      while (!has_left(rank)) {
        if (!patience.pause()) return;
      }
    }
  } catch (...) {
    // Ignored: without the store, nobody is waiting.
  }
}

bool Team::has_left(int rank) const { return board_.peek(key_of("left", rank)).has_value(); }

Meeting Team::meeting(const std::string& kind, std::int64_t step, std::string purpose) {
  auto& [last_step, count] = counts_[kind];
  count = std::exchange(last_step, step) == step ? count + 1 : 1;
  return {fmt::format("{}/{}/{}/{}", generation_, kind, step, count), std::move(purpose), timeout_seconds_};
}

void Team::report(const Meeting& meeting, const Value& message) const {
  board_.post(key_of(meeting.key, rank_), message);
}

List Team::gather(const Meeting& meeting, Value own) const {
  List messages(static_cast<std::size_t>(size_));
  messages[0] = std::move(own);
  std::vector<int> missing(messages.size() - 1);
  std::iota(missing.begin(), missing.end(), 1);
  for (Patience patience(meeting.timeout_seconds, size_);;) {
    std::erase_if(missing, [&](int rank) {
      const bool is_gone = patience.has_waited_long() && has_left(rank);
      std::optional<Value> message = board_.take(key_of(meeting.key, rank));
      if (!message && is_gone) fail_gone(rank, meeting.purpose);
      if (message) messages[static_cast<std::size_t>(rank)] = std::move(*message);
      return message.has_value();
    });
    if (missing.empty()) return messages;
    if (!patience.pause()) fail_late(missing, meeting.purpose, meeting.timeout_seconds);
  }
}

void Team::announce(const Meeting& meeting, const Value& message) {
  try {
    board_.post(meeting.key, message);
  } catch (const Error&) {
    return;  // what was decided holds, a commit above all; the others find the store gone by themselves
  }
  const std::scoped_lock guard(mutex_);
  announced_.push_back(meeting.key);
}

// Twice the time, so that the leader gets to say which rank it is waiting for.
Value Team::hear(const Meeting& meeting) const {
  Patience patience(2 * meeting.timeout_seconds, size_);
  do {
    const bool is_gone = patience.has_waited_long() && has_left(0);
    if (const auto message = board_.peek(meeting.key)) return throw_if_failure(*message);
    if (is_gone) fail_gone(0, meeting.purpose);
  } while (patience.pause());
  fail_late({0}, meeting.purpose, 2 * meeting.timeout_seconds);
}

Value Team::decide(const Meeting& meeting, const std::function<Value()>& choose) {
  if (!leads()) return hear(meeting);
  std::exception_ptr thrown;
  Value choice = outcome_of(choose, thrown);
  announce(meeting, choice);
  if (thrown) std::rethrow_exception(thrown);
  return choice;
}

Value Team::agree(const Meeting& meeting, const std::function<Value()>& own,
                  const std::function<Value(const List&)>& combine) {
  std::exception_ptr thrown;
  const Value message = outcome_of(own, thrown);
  try {
    if (!leads()) report(meeting, message);
    return decide(meeting, [&] {
      const List messages = gather(meeting, message);
      throw_first_failure(messages);
      return combine(messages);
    });
  } catch (const Error&) {
    if (thrown) std::rethrow_exception(thrown);
    throw;
  }
}

std::vector<std::string> Team::take_announced() {
  const std::scoped_lock guard(mutex_);
  return std::exchange(announced_, {});
}

}  // namespace ckpt::internal
