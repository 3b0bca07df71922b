#include "base/processes.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <sstream>

#include "formats/fail.hpp"
#include "fs/file_system.hpp"
#include "fs/kernel_files.hpp"

namespace ckpt::internal {
namespace {

// The wait after SIGKILL is limited, because a process that hangs in a driver does not end even then.
constexpr double seconds_after_kill = 10;

class Deadline {
 public:
  explicit Deadline(double seconds) : seconds_(seconds) {}
  double left() const {
    return seconds_ - std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  double seconds_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

std::set<pid_t> own_children() {
  std::set<pid_t> children;
  for (const std::string& name : real_file_system().list("/proc")) {
    if (name.find_first_not_of("0123456789") != std::string::npos) continue;
    const std::string status = read_kernel_file("/proc/" + name + "/stat");
    std::istringstream fields(status.substr(status.rfind(')') + 1));
    char state = 0;
    pid_t parent = 0;
    if (fields >> state >> parent && parent == getpid()) children.insert(std::stoi(name));
  }
  return children;
}

// Reaps ended children, adopted orphans among them, until it finds `child`. Returns the status of `child`, or
// nothing if it has not ended.
std::optional<ExitStatus> reap_children(pid_t child) {
  int status = 0;
  for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
    if (ended == child) return exit_status_of(status);
  }
  return std::nullopt;
}

}  // namespace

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
  return info;
}

pid_t Processes::start(const std::vector<std::string>& command, const Variables& variables,
                       bool is_hook) const {
  std::vector<std::string> arguments = command;
  std::vector<std::string> environment;
  for (char* const* entry = environ; *entry; ++entry) {
    const std::string text = *entry;
    if (!variables.contains(text.substr(0, text.find('=')))) environment.push_back(text);
  }
  for (const auto& [name, value] : variables) environment.push_back(fmt::format("{}={}", name, value));

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &mask_before_);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | (is_hook ? POSIX_SPAWN_SETPGROUP : 0));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (is_hook) posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments.at(0).c_str(), &actions, &attributes,
                                 pointers_to(arguments).data(), pointers_to(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) throw SystemError(error, "start", command[0]);
  return child;
}

// As a subreaper, this process adopts the command's orphans. That includes those in sessions of their own,
// such as torchrun's workers.
ExitStatus Processes::run(const std::vector<std::string>& command, const Variables& variables,
                          const std::function<void()>& tick) {
  earlier_children_ = own_children();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const pid_t child = start(command, variables, false);
  while (true) {
    const auto signal = next_signal(1);
    // A signal that the terminal sent has already reached the command, so it is not forwarded. SIGHUP is the
    // exception, because a hangup may reach only the session's leader.
    if (signal && signal->si_signo != SIGCHLD && (signal->si_code != SI_KERNEL || signal->si_signo == SIGHUP))
      kill(child, signal->si_signo);
    tick();
    if (const auto exit_status = reap_children(child)) return *exit_status;
  }
}

// Only direct children are signalled, because their ids can't be reused before this process reaps them. When
// one ends, this process adopts its children and signals them in turn.
std::size_t Processes::end_leftovers(double grace_seconds) {
  std::set<pid_t> signalled;
  for (const Deadline grace(grace_seconds); grace.left() > -seconds_after_kill; next_signal(0.05)) {
    reap_children(0);
    std::set<pid_t> children = own_children();
    std::erase_if(children, [&](pid_t pid) { return earlier_children_.contains(pid); });
    if (children.empty()) break;
    for (const pid_t pid : children) {
      if (signalled.insert(pid).second || grace.left() < 0) kill(pid, grace.left() < 0 ? SIGKILL : SIGTERM);
    }
  }
  prctl(PR_SET_CHILD_SUBREAPER, 0);
  return signalled.size();
}

std::optional<ExitStatus> Processes::run_hook(const std::string& line, const Variables& variables,
                                              double limit_seconds) {
  const pid_t child = start({"/bin/sh", "-c", line}, variables, true);
  for (const Deadline limit(limit_seconds); limit.left() > 0; next_signal(limit.left())) {
    if (const auto exit_status = reap_children(child)) return exit_status;
  }
  kill(-child, SIGKILL);
  return std::nullopt;
}

bool Processes::sleep(double seconds) {
  const Deadline end(seconds);
  while (stop_signal_ == 0 && (next_signal(end.left()) || end.left() > 0)) {
  }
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
