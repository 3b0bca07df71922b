#include "ranks/save_offer.hpp"

#include <algorithm>
#include <chrono>
#include <condition_variable>

#include "base/clock.hpp"
#include "ckpt/error.hpp"

namespace ckpt::internal {
namespace {

constexpr const char* calls_key = "calls";
constexpr std::chrono::duration<double> interval{0.05};

std::string taken_key(const Round& round) { return round.phase("taken").key; }

}  // namespace

void JointCalls::start_posting(const Team& team) {
  if (team.rank() != 1) return;
  thread_ = std::jthread([this, &team](const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any wake;
    std::unique_lock guard(mutex);
    std::int64_t posted = 0;
    while (!wake.wait_for(guard, stop, interval, [&] { return stop.stop_requested(); })) {
      const std::int64_t count = count_;
      try {
        if (count != posted) team.messages().post(calls_key, count);
      } catch (...) {
        return;  // The next save reports that the store is gone.
      }
      posted = count;
    }
  });
}

void SaveOffer::take(const Team& team, const Round& round) {
  if (team.rank() == 1) team.messages().post(taken_key(round), true);
}

SaveOffer::Answer SaveOffer::ask() {
  const std::scoped_lock guard(mutex_);
  if (answer_ != Answer::none) return answer_;
  try {
    // The "taken" key is read last, because rank 1 may take the offer and then go on to its next call.
    const std::optional<Value> calls = team_.messages().peek(calls_key);
    const bool has_passed = (calls && calls->as<std::int64_t>() > calls_) || team_.has_left(1);
    if (team_.messages().take(taken_key(round_))) {
      answer_ = Answer::taken;
    } else if (has_passed || steady_seconds() >= deadline_) {
      answer_ = Answer::declined;
    }
  } catch (const Error&) {
    answer_ = Answer::declined;  // The next save reports that the store is gone.
  }
  return answer_;
}

SaveOffer::Answer SaveOffer::wait() {
  while (ask() == Answer::none) sleep_seconds(interval.count());
  return answer_;
}

void SaveOffer::limit_to(double seconds) {
  deadline_ = std::min<double>(deadline_, steady_seconds() + seconds);
}

}  // namespace ckpt::internal
