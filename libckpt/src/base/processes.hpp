#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace ckpt::internal {

using Variables = std::map<std::string, std::string>;

struct ExitStatus {
  int code = 0;  // 128 + the signal, if one ended it
  int signal = 0;
};

// Starts commands, passes signals on to them, and ends what they leave behind. While it lives, this process
// takes signals only through it; so make it before any thread.
class Processes {
 public:
  Processes();
  Processes(const Processes&) = delete;
  Processes& operator=(const Processes&) = delete;
  ~Processes();

  // Calls `tick` about once a second until the command has ended. Follow it with end_leftovers().
  ExitStatus run(const std::vector<std::string>& command, const Variables& variables,
                 const std::function<void()>& tick);

  // Of the last run(), wherever they have moved to, and no others: SIGTERM, then SIGKILL. Returns how many.
  std::size_t end_leftovers(double grace_seconds);

  // A line for the shell. Nothing if it had to be killed for taking longer.
  std::optional<ExitStatus> run_hook(const std::string& line, const Variables& variables,
                                     double limit_seconds);

  // False, and at once, if a signal has asked to stop.
  bool sleep(double seconds);
  int stop_signal() const { return stop_signal_; }

 private:
  pid_t start(const std::vector<std::string>& command, const Variables& variables, bool is_hook) const;
  std::optional<siginfo_t> next_signal(double seconds);

  sigset_t watched_{};
  sigset_t mask_before_{};
  std::set<pid_t> earlier_children_;  // children that we had before the command
  int stop_signal_ = 0;
};

// "1234 (python)"
std::string describe_process(std::int64_t pid);

// How many processes the kernel has killed for memory since it started; nothing if it does not say.
std::optional<std::uint64_t> oom_kill_count();

}  // namespace ckpt::internal
