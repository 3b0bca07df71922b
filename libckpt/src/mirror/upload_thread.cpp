#include "mirror/upload_thread.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/interrupt.hpp"
#include "base/names.hpp"
#include "base/scope_exit.hpp"
#include "events/events.hpp"

namespace ckpt::internal {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr const char* outage = "outage";
constexpr double first_pause = 0.25;
constexpr double longest_pause = 30;
constexpr double longest_pause_while_awaited = 1;
constexpr Seconds look_for_changes_every{2};
constexpr Seconds check_interrupt_every{0.1};

}  // namespace

UploadThread::UploadThread(const Link& link, Uploader& uploader, std::int64_t sequence, bool has_warned,
                           std::function<void(const UploadStatus&)> report)
    : link_(link),
      uploader_(uploader),
      report_(std::move(report)),
      warned_(has_warned ? outage : ""),
      sequence_(sequence),
      thread_([this] { run(); }) {}

UploadThread::~UploadThread() {
  {
    const std::scoped_lock guard(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void UploadThread::wake(std::int64_t saved_sequence) {
  std::unique_lock guard(mutex_);
  sequence_ = std::max(sequence_, saved_sequence);
  ++asked_;
  changed_.notify_all();
}

std::string UploadThread::wait(double seconds, bool once) {
  std::unique_lock guard(mutex_);
  const std::uint64_t wanted = ++asked_;
  ++waiters_;
  const ScopeExit leave([&] {
    if (!guard) guard.lock();
    --waiters_;
  });
  changed_.notify_all();
  const double deadline = steady_seconds() + seconds;
  while (tried_ < wanted || !(once || status_.is_final)) {
    if (steady_seconds() >= deadline) {
      const std::string cause = status_.problem.empty() ? "" : "; " + status_.problem;
      return fmt::format("the wait timed out after {:g} s (mirror_timeout_seconds){}", seconds, cause);
    }
    changed_.wait_for(guard, check_interrupt_every);
    guard.unlock();
    check_interrupt();
    guard.lock();
  }
  return status_.problem;
}

// Commands such as `ckpt pin` change these two files but can't wake this thread, so it polls them.
std::string UploadThread::stamp_of_own_files() const {
  std::string stamp;
  for (const std::string_view name : {state_name, policy_name}) {
    const FileStatus status =
        try_status(*link_.local.fs, link_.local.directory / name).value_or(FileStatus{});
    stamp += fmt::format("{} {} {} ", status.inode, status.size, status.modified.time_since_epoch().count());
  }
  return stamp;
}

UploadStatus UploadThread::try_once(std::int64_t sequence, bool is_awaited) {
  try {
    UploadStatus status{sequence, "", true};
    for (const auto& [id, cause] : uploader_.catch_up(is_awaited).unsendable)
      status.problem +=
          fmt::format("{}{} can't be sent to the mirror: {}", status.problem.empty() ? "" : "; ", id, cause);
    return status;
  } catch (const Refusal& refusal) {
    return {sequence, refusal.what(), true, true};
  } catch (const std::exception& error) {
    return {sequence, error.what(), false};
  }
}

// An outage gets one warning, whatever its errors say.
void UploadThread::warn_of(const UploadStatus& status) {
  const Context& local = link_.local;
  const std::string kind = status.is_refusal ? "refusal" : status.is_final ? status.problem : outage;
  const std::string before = std::exchange(warned_, kind);
  if (kind == before) return;
  if (kind.empty()) {
    local.log.info("the mirror {} has caught up", link_.mirror.address().text);
    return note_event(local, "mirror caught up", "", "");
  }
  const char* consequence =
      !status.is_final    ? "checkpoints wait on the local disk until the mirror answers again"
      : status.is_refusal ? "this trainer now saves only to its own disk, and changes nothing in the mirror"
                          : "other checkpoints are mirrored as usual";
  local.log.warn("{}; {}", status.problem, consequence);
  note_event(local, "mirror behind", "", status.problem);
}

void UploadThread::run() {
  link_.mirror.remote().tick = [this](std::uint64_t /*bytes*/) {
    if (is_stopping_) throw Cancelled();
  };
  std::unique_lock guard(mutex_);
  for (double pause = first_pause; !is_stopping_;) {
    begun_ = asked_;
    const std::int64_t sequence = sequence_;
    const bool is_awaited = waiters_ > 0;
    guard.unlock();
    const std::string stamp = stamp_of_own_files();
    const UploadStatus status = try_once(sequence, is_awaited);
    if (is_stopping_) return;
    warn_of(status);
    report_(status);
    guard.lock();
    status_ = status;
    tried_ = begun_;
    changed_.notify_all();

    // After a failure a new save does not cut the pause short, but a wait does.
    const double ended = steady_seconds();
    const auto is_due = [&] {
      if (status.is_final) return asked_ > begun_;
      const bool has_new_waiter = waiters_ > 0 && asked_ > begun_;
      return has_new_waiter ||
             steady_seconds() >=
                 ended + (waiters_ > 0 ? std::min(pause, longest_pause_while_awaited) : pause);
    };
    while (!is_stopping_ && !is_due()) {
      if (changed_.wait_for(guard, status.is_final ? look_for_changes_every : Seconds(first_pause)) ==
          std::cv_status::no_timeout)
        continue;
      guard.unlock();
      const bool has_changed = status.is_final && stamp != stamp_of_own_files();
      guard.lock();
      asked_ += has_changed ? 1 : 0;
    }
    pause = status.is_final ? first_pause : std::min(2 * pause, longest_pause);
  }
}

}  // namespace ckpt::internal
