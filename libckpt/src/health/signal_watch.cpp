#include "health/signal_watch.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <mutex>
#include <utility>

#include "base/scope_exit.hpp"
#include "formats/fail.hpp"

namespace ckpt::internal {
namespace {

// The state of one signal, for all watches in the process.
struct Slot {
  std::atomic<unsigned> count = 0;
  std::atomic<pid_t> owner = 0;
  int watchers = 0;
  std::atomic<bool> chaining = false;
  struct sigaction earlier{};

  // These three start anew with the first watch.
  unsigned first_count = 0;
  bool raises_again = false;
  bool has_stopped = false;
};

std::array<Slot, NSIG> slots;
std::mutex slots_mutex;

Slot& slot_of(int signal) { return slots[static_cast<std::size_t>(signal)]; }

// A handler may interrupt code that is about to read errno.
auto keep_errno() {
  return ScopeExit([before = errno] { errno = before; });
}

void on_signal(int signal, siginfo_t* info, void* context) {
  const auto restore_errno = keep_errno();
  Slot& slot = slot_of(signal);
  ++slot.count;
  const struct sigaction& earlier = slot.earlier;
  if (earlier.sa_handler == SIG_IGN) return;
  if (earlier.sa_handler != SIG_DFL) {
    // The earlier handler may itself have been installed over this one and call it, which would loop forever.
    if (slot.chaining.exchange(true)) return;
    if (earlier.sa_flags & SA_SIGINFO) {
      earlier.sa_sigaction(signal, info, context);
    } else {
      earlier.sa_handler(signal);
    }
    slot.chaining = false;
  } else if (slot.owner != getpid()) {
    // No watch will act on the signal, because this is a forked worker or the last watch has ended. The
    // signal therefore gets its default action.
    sigaction(signal, &earlier, nullptr);
    raise(signal);
  }
}

// The caller holds the mutex. A handler that the program has installed, before ours or after it, has seen the
// signal already.
bool is_unanswered(int signal) {
  const Slot& slot = slot_of(signal);
  if (!slot.raises_again || slot.has_stopped || slot.count == slot.first_count) return false;
  struct sigaction current{};
  sigaction(signal, nullptr, &current);
  return (current.sa_sigaction == on_signal ? slot.earlier : current).sa_handler == SIG_DFL;
}

std::array<struct sigaction, NSIG> worker_handlers;
std::atomic<pid_t> workers_trainer = 0;

void on_signal_in_worker(int signal, siginfo_t* info, void* context) {
  const auto restore_errno = keep_errno();
  if (info->si_pid != workers_trainer) return;
  const struct sigaction& earlier = worker_handlers[static_cast<std::size_t>(signal)];
  if (earlier.sa_flags & SA_SIGINFO) {
    earlier.sa_sigaction(signal, info, context);
    return;
  }
  sigaction(signal, &earlier, nullptr);
  raise(signal);
}

}  // namespace

void leave_signals_to(pid_t trainer, const std::vector<int>& signals) {
  workers_trainer = trainer;
  struct sigaction action{};
  action.sa_sigaction = on_signal_in_worker;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : signals) {
    struct sigaction earlier{};
    if (sigaction(signal, &action, &earlier) == 0 && earlier.sa_sigaction != on_signal_in_worker)
      worker_handlers.at(static_cast<std::size_t>(signal)) = earlier;
  }
}

SignalWatch::SignalWatch(const std::vector<int>& signals, Unanswered unanswered) : pid_(getpid()) {
  for (const int signal : signals) {
    struct sigaction current{};
    if (signal == SIGKILL || signal == SIGSTOP || signal >= NSIG ||
        sigaction(signal, nullptr, &current) != 0) {
      fail(ErrorCode::invalid_argument, "signal {} can't be caught", signal);
    }
  }
  const std::scoped_lock guard(slots_mutex);
  for (const int signal : signals) {
    Slot& slot = slot_of(signal);
    if (seen_.contains(signal)) continue;
    if (slot.owner != pid_) {
      slot.watchers = 0;  // A forked process does not count its parent's watches.
      slot.first_count = slot.count;
      slot.raises_again = slot.has_stopped = false;
    }
    seen_[signal] = slot.has_stopped ? slot.count.load() : slot.first_count;
    slot.raises_again |= unanswered == Unanswered::raised_again;
    slot.owner = pid_;
    ++slot.watchers;
    struct sigaction current{};
    sigaction(signal, nullptr, &current);
    if (current.sa_sigaction == on_signal) continue;
    slot.earlier = current;
    struct sigaction action{};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

SignalWatch::~SignalWatch() {
  if (getpid() != pid_) return;
  const std::scoped_lock guard(slots_mutex);
  for (const auto& [signal, count] : seen_) {
    Slot& slot = slot_of(signal);
    if (--slot.watchers > 0) continue;
    slot.owner = 0;
    struct sigaction current{};
    sigaction(signal, nullptr, &current);
    // A handler that was installed after this one stays in place, and may go on calling this one.
    if (current.sa_sigaction == on_signal) sigaction(signal, &slot.earlier, nullptr);
    // This thread may have blocked the signal, so it is sent to the process.
    if (is_unanswered(signal)) kill(pid_, signal);
  }
}

void SignalWatch::note_stop() {
  const std::scoped_lock guard(slots_mutex);
  for (const auto& [signal, count] : seen_) slot_of(signal).has_stopped = true;
}

std::optional<int> SignalWatch::unanswered() const {
  const std::scoped_lock guard(slots_mutex);
  for (const auto& [signal, count] : seen_) {
    if (is_unanswered(signal)) return signal;
  }
  return std::nullopt;
}

std::optional<int> SignalWatch::take() {
  std::optional<int> found;
  for (auto& [signal, seen] : seen_) {
    const unsigned count = slot_of(signal).count;
    if (std::exchange(seen, count) != count) found = signal;
  }
  return found;
}

}  // namespace ckpt::internal
