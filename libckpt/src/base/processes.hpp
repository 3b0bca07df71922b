#pragma once

#include <sys/types.h>

#include <csignal>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace ckpt::internal {

using Variables = std::map<std::string, std::string>;

struct ExitStatus {
  int code = 0;  // 128 plus the signal's number, if a signal ended the process.
  int signal = 0;
};

ExitStatus exit_status_of(int wait_status);

// Returns the texts as an array for exec, which ends with a null pointer.
std::vector<char*> pointers_to(std::vector<std::string>& texts);

// Starts commands, forwards signals to them, and ends the processes that they leave behind. While this object
// exists, the signals that it handles are blocked and are received only through it. Construct it before
// starting any thread, so that every thread inherits that mask.
class Processes {
 public:
  Processes();
  Processes(const Processes&) = delete;
  Processes& operator=(const Processes&) = delete;
  ~Processes();

  // Runs the command, and calls `tick` about once a second until it has ended. The caller must then call
  // end_leftovers().
  ExitStatus run(const std::vector<std::string>& command, const Variables& variables,
                 const std::function<void()>& tick);

  // Ends the processes that the last run() left behind, even those in another process group or session, and
  // no others. They get SIGTERM, and SIGKILL after `grace_seconds`. Returns how many there were.
  std::size_t end_leftovers(double grace_seconds);

  // Runs `line` in a shell. Returns nothing if it ran past `limit_seconds` and was killed.
  std::optional<ExitStatus> run_hook(const std::string& line, const Variables& variables,
                                     double limit_seconds);

  // Returns false, without waiting any longer, if a signal has asked this process to stop.
  bool sleep(double seconds);
  int stop_signal() const { return stop_signal_; }

 private:
  pid_t start(const std::vector<std::string>& command, const Variables& variables, bool is_hook) const;
  std::optional<siginfo_t> next_signal(double seconds);

  sigset_t watched_{};
  sigset_t mask_before_{};
  std::set<pid_t> earlier_children_;  // These existed before the command, so they are not its leftovers.
  int stop_signal_ = 0;
};

// Returns the id and the name of a process, as in "1234 (python)".
std::string describe_process(std::int64_t pid);

// Returns how many processes the kernel's OOM killer has killed since boot, or nothing if the kernel does not
// report that.
std::optional<std::uint64_t> oom_kill_count();

}  // namespace ckpt::internal
