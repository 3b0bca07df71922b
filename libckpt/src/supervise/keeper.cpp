#include "supervise/keeper.hpp"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <set>

#include "supervise/stop_watch.hpp"

namespace ckpt::internal {
namespace {

constexpr const char* mark_variable = "CKPT_SUPERVISOR";
constexpr const char* kept_mark_variable = "CKPT_KEPT_SUPERVISOR";
constexpr const char* kept_directory_variable = "CKPT_KEPT_DIR";
constexpr double keeper_poll_seconds = 0.2;

using Identities = std::set<std::pair<pid_t, std::uint64_t>>;

// Returns the last command that the supervisor has named, once the supervisor is gone.
Identities wait_for_end_of_supervisor() {
  Identities command;
  for (pid_t pid = 0;;) {
    const ssize_t count = recv(STDIN_FILENO, &pid, sizeof pid, 0);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return command;
    command.clear();
    for (const ProcessInfo& it : all_processes()) {
      if (it.pid == pid) command.insert(it.identity());
    }
  }
}

}  // namespace

// Only the root of each process tree gets SIGTERM. A launcher passes it on, and may treat a second one as a
// demand to exit at once.
int run_keeper() {
  const char *mark = std::getenv(kept_mark_variable), *directory = std::getenv(kept_directory_variable);
  if (!mark || !directory) return 2;
  prctl(PR_SET_NAME, std::string(keeper_name).c_str());
  // A scheduler may signal every process of the job, and the supervisor may still need its keeper then.
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}) std::signal(signal, SIG_IGN);
  close(STDOUT_FILENO);
  Identities known = wait_for_end_of_supervisor(), told;

  const Context context{directory, Log::silent()};
  const std::string entry = fmt::format("{}={}", mark_variable, mark);
  StopWatch watch(steady_seconds(), stop_grace_seconds, stuck_save_seconds);
  ActivityMeter meter;
  for (bool kills = false;; sleep_seconds(keeper_poll_seconds)) {
    const ProcessList left = process_trees([&](const ProcessInfo& it) {
      return known.contains(it.identity()) || has_in_environment(it.pid, entry);
    });
    if (left.empty()) return 0;
    std::optional<Heartbeat> leader = read_heartbeat(context);
    if (leader && leader->host == context.host && !process_exists(leader->pid)) leader.reset();
    const double now = steady_seconds();
    if (kills) return 1;  // A process that survives SIGKILL is stuck in a driver, and is harmless.
    kills = watch.allows_kill(now, leader, meter.measure(left, now));
    for (const ProcessInfo& it : left) {
      known.insert(it.identity());
      const bool is_top = std::ranges::count(left, it.parent, &ProcessInfo::pid) == 0;
      if (kills || (is_top && told.insert(it.identity()).second)) kill(it.pid, kills ? SIGKILL : SIGTERM);
    }
  }
}

Keeper::Keeper(const Context& context, Processes& processes) : processes_(processes) {
  std::array<int, 2> ends{-1, -1};
  try {
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0)
      throw SystemError(errno, "start", keeper_name);
    pid_ = processes.start_helper("/proc/self/exe", {std::string(keeper_name)},
                                  {{kept_mark_variable, mark_}, {kept_directory_variable, context.directory}},
                                  ends[0]);
  } catch (const Error& error) {
    context.log.warn("{}; if `ckpt run` is killed, the trainer will go on", error.what());
  }
  close(ends[0]);
  socket_ = ends[1];
}

Keeper::~Keeper() {
  // After an error the command may still be running, and the keeper then ends it.
  if (pid_ > 0 && std::uncaught_exceptions() == 0 && !processes_.take_status(pid_)) {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  close(socket_);
}

Variables Keeper::marks() const { return {{mark_variable, mark_}}; }

void Keeper::watch(pid_t command) const {
  send(socket_, &command, sizeof command, MSG_NOSIGNAL | MSG_DONTWAIT);
}

}  // namespace ckpt::internal
