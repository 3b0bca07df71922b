#include "base/processes.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/clock.hpp"
#include "formats/fail.hpp"
#include "fs/file_system.hpp"
#include "fs/kernel_files.hpp"

namespace ckpt::internal {

ExitStatus exit_status_of(int wait_status) {
  return WIFSIGNALED(wait_status) ? ExitStatus{128 + WTERMSIG(wait_status), WTERMSIG(wait_status)}
                                  : ExitStatus{WEXITSTATUS(wait_status)};
}

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size() + 1);
  for (std::string& text : texts) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

Processes::Processes() {
  std::signal(SIGCHLD, SIG_DFL);
  sigemptyset(&watched_);
  for (const int signal : {SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}) {
    struct sigaction current{};
    sigaction(signal, nullptr, &current);
    // A signal that is ignored, as under nohup, stays ignored.
    if (current.sa_handler != SIG_IGN) sigaddset(&watched_, signal);
  }
  pthread_sigmask(SIG_BLOCK, &watched_, &mask_before_);
}

Processes::~Processes() {
  while (next_signal(0)) {
  }
  pthread_sigmask(SIG_SETMASK, &mask_before_, nullptr);
}

std::optional<siginfo_t> Processes::next_signal(double seconds) {
  double whole = 0;
  const double fraction = std::modf(std::max(seconds, 0.0), &whole);
  const timespec limit{static_cast<time_t>(whole), static_cast<long>(fraction * 1e9)};
  siginfo_t info{};
  if (sigtimedwait(&watched_, &info, &limit) < 0) return std::nullopt;
  if (info.si_signo != SIGCHLD && info.si_signo != SIGUSR2) stop_signal_ = info.si_signo;
  if (info.si_signo == SIGTERM || info.si_signo == SIGINT) ++terminations_;
  return info;
}

pid_t Processes::start(const std::string& program, std::vector<std::string> words, const Variables& variables,
                       std::optional<int> helper_input) {
  std::vector<std::string> environment;
  for (char* const* entry = environ; *entry; ++entry) {
    const std::string text = *entry;
    if (!variables.contains(text.substr(0, text.find('=')))) environment.push_back(text);
  }
  for (const auto& [name, value] : variables) environment.push_back(fmt::format("{}={}", name, value));

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &mask_before_);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | (helper_input ? POSIX_SPAWN_SETPGROUP : 0));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (helper_input == -1) {
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  } else if (helper_input) {
    posix_spawn_file_actions_adddup2(&actions, *helper_input, STDIN_FILENO);
  }
  pid_t child = 0;
  const int error = posix_spawnp(&child, program.c_str(), &actions, &attributes, pointers_to(words).data(),
                                 pointers_to(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) throw SystemError(error, "start", program);
  statuses_[child].reset();
  return child;
}

pid_t Processes::start_command(const std::vector<std::string>& command, const Variables& variables) {
  earlier_children_.clear();
  std::set<pid_t> groups;
  for (const ProcessInfo& it : all_processes()) {
    if (it.parent == getpid()) earlier_children_.insert(it.pid);
    groups.insert(it.group);
  }
  std::erase_if(helper_groups_, [&](pid_t group) { return !groups.contains(group); });
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  return command_ = start(command.at(0), command, variables, std::nullopt);
}

void Processes::end_command() {
  wait(0);
  prctl(PR_SET_CHILD_SUBREAPER, 0);
}

pid_t Processes::start_helper(const std::string& program, const std::vector<std::string>& words,
                              const Variables& variables, int input) {
  return *helper_groups_.insert(start(program, words, variables, input)).first;
}

std::optional<ExitStatus> Processes::take_status(pid_t child) {
  const std::optional<ExitStatus> status = statuses_[child];
  if (status) statuses_.erase(child);
  return status;
}

ProcessList Processes::command_processes() const {
  return process_trees([&, own = getpid()](const ProcessInfo& it) {
    return it.parent == own && !earlier_children_.contains(it.pid) && !helper_groups_.contains(it.group);
  });
}

void Processes::wait(double seconds) {
  const auto signal = next_signal(seconds);
  // A signal that the terminal sent has already reached the command, so it is not forwarded. SIGHUP is the
  // exception, because a hangup may reach only the session's leader.
  if (command_ != 0 && signal && signal->si_signo != SIGCHLD &&
      (signal->si_code != SI_KERNEL || signal->si_signo == SIGHUP))
    kill(command_, signal->si_signo);
  int status = 0;
  for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
    if (statuses_.contains(ended)) statuses_[ended] = exit_status_of(status);
    if (ended == command_) command_ = 0;
    earlier_children_.erase(ended);
  }
}

bool Processes::sleep(double seconds) {
  const double end = steady_seconds() + seconds;
  // A child's end may be pending as well as a signal, so each call looks twice.
  wait(0);
  do {
    wait(stop_signal_ == 0 ? end - steady_seconds() : 0);
  } while (stop_signal_ == 0 && steady_seconds() < end);
  return stop_signal_ == 0;
}

std::string describe_process(std::int64_t pid) {
  const std::string line = read_kernel_file(fmt::format("/proc/{}/comm", pid));
  const std::string name = line.substr(0, line.find('\n'));
  return name.empty() ? std::to_string(pid) : fmt::format("{} ({})", pid, name);
}

std::optional<std::uint64_t> oom_kill_count() {
  std::istringstream counters(read_kernel_file("/proc/vmstat"));
  std::string name;
  for (std::uint64_t count = 0; counters >> name >> count;) {
    if (name == "oom_kill") return count;
  }
  return std::nullopt;
}

}  // namespace ckpt::internal
