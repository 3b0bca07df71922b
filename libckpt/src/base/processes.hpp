#pragma once

#include <sys/types.h>

#include <csignal>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/process_table.hpp"

namespace ckpt::internal {

using Variables = std::map<std::string, std::string>;

struct ExitStatus {
  int code = 0;  // 128 plus the signal's number, if a signal ended the process.
  int signal = 0;
};

ExitStatus exit_status_of(int wait_status);

// Returns the texts as an array for exec, which ends with a null pointer.
std::vector<char*> pointers_to(std::vector<std::string>& texts);

// Starts a command and its helpers, receives the signals that are meant for the command, and knows which
// processes belong to it. While this object exists, the signals that it handles are blocked and are received
// only through it. Construct it before starting any thread, so that every thread inherits that mask.
class Processes {
 public:
  Processes();
  Processes(const Processes&) = delete;
  Processes& operator=(const Processes&) = delete;
  ~Processes();

  // From here until end_command(), this process adopts the command's orphans, even those in sessions of their
  // own, such as torchrun's workers.
  pid_t start_command(const std::vector<std::string>& command, const Variables& variables);
  void end_command();

  // A helper has a process group of its own, and what it starts is never taken for the command's. `program`
  // is run with the name `words[0]`, and reads from the descriptor `input`, or from nothing if that is -1.
  pid_t start_helper(const std::string& program, const std::vector<std::string>& words,
                     const Variables& variables, int input = -1);

  // Returns the status of the command or a helper, once, after it has ended.
  std::optional<ExitStatus> take_status(pid_t child);

  // Returns the running processes that the command has started, and the command itself.
  ProcessList command_processes() const;

  // Waits until a signal comes, a child ends or the time is over. A signal is passed on to the command.
  void wait(double seconds);

  // Returns false, without waiting any longer, if a signal has asked this process to stop.
  bool sleep(double seconds);
  int stop_signal() const { return stop_signal_; }
  int terminations() const { return terminations_; }  // How often SIGTERM or SIGINT has come.

 private:
  pid_t start(const std::string& program, std::vector<std::string> words, const Variables& variables,
              std::optional<int> helper_input);
  std::optional<siginfo_t> next_signal(double seconds);

  sigset_t watched_{};
  sigset_t mask_before_{};
  std::set<pid_t> earlier_children_;  // These existed before the command, so they are not its own.
  std::set<pid_t> helper_groups_;
  std::map<pid_t, std::optional<ExitStatus>> statuses_;
  pid_t command_ = 0;  // It is 0 once the command has been reaped, since its id may then be used again.
  int stop_signal_ = 0;
  int terminations_ = 0;
};

// Returns the id and the name of a process, as in "1234 (python)".
std::string describe_process(std::int64_t pid);

// Returns how many processes the kernel's OOM killer has killed since boot, or nothing if the kernel does not
// report that.
std::optional<std::uint64_t> oom_kill_count();

}  // namespace ckpt::internal
