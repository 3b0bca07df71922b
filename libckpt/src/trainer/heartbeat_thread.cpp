#include "trainer/heartbeat_thread.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/names.hpp"
#include "base/work.hpp"

namespace ckpt::internal {
namespace {

// Returns the interval that `ckpt run` asks for, or 0.
double asked_seconds() {
  const char* text = std::getenv(heartbeat_variable);
  const double milliseconds = text ? static_cast<double>(std::strtol(text, nullptr, 10)) : 0;
  return std::clamp(milliseconds / 1000, 0.0, 3600.0);
}

}  // namespace

HeartbeatThread::HeartbeatThread(const Context& context, int rank, double seconds, Hooks hooks)
    : context_(context),
      hooks_(std::move(hooks)),
      last_{.token = random_hex(), .host = context.host, .pid = getpid(), .rank = rank} {
  const double asked = asked_seconds();
  if (seconds <= 0 || (rank > 0 && asked == 0)) return;
  if (asked > 0) seconds = rank > 0 ? asked : std::min(seconds, asked);
  // The first beat is written here, so that `ckpt save` finds the trainer as soon as its Manager exists.
  if (rank == 0) clear_heartbeat(context_, rank);
  beat();
  thread_ = std::jthread([this, seconds](const std::stop_token& stop) { run(stop, seconds); });
}

HeartbeatThread::~HeartbeatThread() {
  if (!thread_.joinable()) return;
  thread_.request_stop();
  thread_.join();
  // Where locks do not reach, another trainer may have taken the store over.
  const auto newest = last_.rank == 0 ? read_heartbeat(context_) : std::nullopt;
  if (!newest || newest->token == last_.token) clear_heartbeat(context_, last_.rank);
}

void HeartbeatThread::beat() {
  const std::pair before(last_.step, last_.work);
  const auto gain = [](std::int64_t& seen, std::int64_t now) { return now - std::exchange(seen, now); };
  const std::int64_t transferred = gain(mirror_work_, work_counts().mirror);
  last_.work +=
      gain(own_work_, work_counts().disk + work_counts().dropped_batches) + (waits_ > 0 ? transferred : 0);
  ++last_.beat;
  last_.step = std::max<std::int64_t>(step_, 0);
  last_.has_stepped = has_stepped_;
  last_.is_busy = waits_ > 0 || hooks_.is_saving();
  last_.saves = saves_;
  if (last_.beat == 1 || before != std::pair(last_.step, last_.work)) last_progress_ = steady_seconds();
  last_.idle_milliseconds = static_cast<std::int64_t>(1000 * (steady_seconds() - last_progress_));
  try {
    write_heartbeat(context_, last_);
  } catch (const std::exception& error) {
    if (!std::exchange(has_failed_, true)) context_.log.info("a heartbeat was not written: {}", error.what());
  }
}

void HeartbeatThread::run(const std::stop_token& stop, double seconds) {
  std::mutex mutex;
  std::condition_variable_any stopping;
  std::unique_lock guard(mutex);
  while (!stopping.wait_for(guard, stop, std::chrono::duration<double>(seconds),
                            [&] { return stop.stop_requested(); })) {
    try {
      beat();
      hooks_.after_beat(last_.token);
    } catch (...) {
      // Ignored: memory has run out, and the next beat tries again.
    }
  }
}

}  // namespace ckpt::internal
