#include "base/child.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <sstream>

#include "base/clock.hpp"
#include "base/scope_exit.hpp"
#include "formats/fail.hpp"
#include "fs/paths.hpp"

namespace ckpt::internal {
namespace {

constexpr int child_niceness = 10;
constexpr int poll_milliseconds = 20;
constexpr int pipe_bytes = 1 << 20;
constexpr double seconds_to_clean_up = 2;

// Owns a descriptor above the three standard ones, so that the child can move it there without a clash.
class Channel {
 public:
  Channel(int number, const Path& program) {
    if (number >= 0) number_ = fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    const int error = errno;
    if (number >= 0) ::close(number);
    if (number_ < 0) throw SystemError(error, "start", program);
  }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() { close(); }

  int number() const { return number_; }
  void close() {
    if (number_ >= 0) ::close(std::exchange(number_, -1));
  }

 private:
  int number_ = -1;
};

struct Pipe {
  explicit Pipe(const Path& program) : Pipe(new_ends(), program) {}
  Pipe(std::array<int, 2> ends, const Path& program) : out(ends[0], program), in(ends[1], program) {
    fcntl(out.number(), F_SETFL, O_NONBLOCK);
    fcntl(out.number(), F_SETPIPE_SZ, pipe_bytes);
  }

  static std::array<int, 2> new_ends() {
    std::array<int, 2> ends{-1, -1};
    return pipe2(ends.data(), O_CLOEXEC) == 0 ? ends : std::array{-1, -1};
  }

  // Passes on what has arrived. Returns false if that was nothing.
  bool read_into(const std::function<void(std::string_view)>& take, std::vector<char>& buffer) {
    const ssize_t count = out.number() < 0 ? -1 : read(out.number(), buffer.data(), buffer.size());
    if (count == 0) out.close();
    if (count > 0 && take) take({buffer.data(), static_cast<std::size_t>(count)});
    return count > 0;
  }

  Channel out;
  Channel in;
};

// A build for old systems has kernel headers without close_range, and may still run on a kernel that has it.
#ifdef SYS_close_range
constexpr long close_range_call = SYS_close_range;
#else
constexpr long close_range_call = 436;  // on x86-64, Arm and POWER
#endif

// This runs in the memory of the parent, so it makes only system calls.
[[noreturn]] void become_program(pid_t parent, const std::array<int, 3>& streams, char* const* arguments,
                                 char* const* environment) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(127);
  struct sigaction usual{};
  for (int signal = 1; signal < NSIG; ++signal) sigaction(signal, &usual, nullptr);
  for (int target = 0; target <= STDERR_FILENO; ++target)
    dup2(streams[static_cast<std::size_t>(target)], target);
  syscall(close_range_call, STDERR_FILENO + 1, ~0U, 0);
  setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + child_niceness);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  execve(arguments[0], arguments, environment);
  _exit(127);
}

// posix_spawn can't ask for the child's death with its parent, and fork would copy a trainer's page tables
// and run its libraries' fork handlers. That leaves vfork.
pid_t start_child(const Child& child, const std::array<int, 3>& streams) {
  std::vector<std::string> words{child.program.native()}, variables;
  words.insert(words.end(), child.arguments.begin(), child.arguments.end());
  for (const auto& [name, value] : child.environment) variables.push_back(fmt::format("{}={}", name, value));
  const std::vector<char*> arguments = pointers_to(words), environment = pointers_to(variables);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  const pid_t parent = getpid();
  // NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork, clang-analyzer-unix.Vfork,
  // bugprone-unsafe-functions)
  const pid_t pid = vfork();
  if (pid == 0) become_program(parent, streams, arguments.data(), environment.data());
  // NOLINTEND(clang-analyzer-security.insecureAPI.vfork, clang-analyzer-unix.Vfork,
  // bugprone-unsafe-functions)
  const int error = errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (pid < 0) throw SystemError(error, "start", child.program);
  return pid;
}

// Returns whether the child has ended.
bool reap(pid_t pid, std::optional<ExitStatus>& result) {
  int status = 0;
  const pid_t ended = waitpid(pid, &status, WNOHANG);
  if (ended == pid) result = exit_status_of(status);
  return ended == pid || (ended < 0 && errno == ECHILD);
}

// SIGTERM comes first, because rclone then aborts its multipart uploads.
void end_child(pid_t pid) {
  std::optional<ExitStatus> ignored;
  kill(-pid, SIGTERM);
  for (const double deadline = steady_seconds() + seconds_to_clean_up; !reap(pid, ignored);
       sleep_seconds(0.005)) {
    if (steady_seconds() >= deadline) kill(-pid, SIGKILL);
  }
}

}  // namespace

Variables current_environment() {
  Variables variables;
  for (char* const* entry = environ; *entry; ++entry) {
    const std::string_view text = *entry;
    if (const std::size_t equals = text.find('='); equals != std::string_view::npos)
      variables.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return variables;
}

Path find_program(const std::string& name, const Variables& environment) {
  const auto path = environment.find("PATH");
  std::istringstream folders(path == environment.end() ? "/usr/local/bin:/usr/bin:/bin" : path->second);
  for (std::string folder; std::getline(folders, folder, ':');) {
    const auto status = try_status(real_file_system(), Path(folder) / name);
    if (status && status->type == FileType::regular && status->is_executable)
      return normalized(Path(".") / folder / name);
  }
  return {};
}

// The end of the output does not show that the child has ended, nor the other way round: a data loader's
// worker that is forked at the wrong moment keeps the pipes open.
std::optional<ExitStatus> run_child(const Child& child) {
  const Channel input(memfd_create("input", MFD_CLOEXEC), child.program);
  if (pwrite(input.number(), child.input.data(), child.input.size(), 0) != std::ssize(child.input))
    throw SystemError(errno, "start", child.program);
  Pipe output(child.program), errors(child.program);
  std::vector<char> buffer(pipe_bytes);
  const pid_t pid = start_child(child, {input.number(), output.in.number(), errors.in.number()});
  bool has_ended = false;
  const ScopeExit end_early([&] {
    if (!has_ended) end_child(pid);
  });
  output.in.close();
  errors.in.close();

  std::optional<ExitStatus> result;
  while (true) {
    has_ended = has_ended || reap(pid, result);
    const bool had_output = output.read_into(child.on_output, buffer);
    const bool had_errors = errors.read_into(child.on_error_output, buffer);
    if (has_ended && !had_output && !had_errors) return result;
    if (child.tick) child.tick();
    std::array<pollfd, 2> waiting{{{output.out.number(), POLLIN, 0}, {errors.out.number(), POLLIN, 0}}};
    const bool is_ending = output.out.number() < 0 && errors.out.number() < 0;
    if (!has_ended) poll(waiting.data(), waiting.size(), is_ending ? 1 : poll_milliseconds);
  }
}

}  // namespace ckpt::internal
