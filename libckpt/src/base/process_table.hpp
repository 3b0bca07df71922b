#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// Reads what /proc says about processes. One that ends meanwhile, or that is another user's, gives zeros.
namespace ckpt::internal {

struct ProcessInfo {
  pid_t pid = 0;
  pid_t parent = 0;
  pid_t group = 0;
  bool has_ended = false;     // It is only waiting to be reaped.
  std::uint64_t started = 0;  // This tells it from an earlier process with the same id.
  double cpu_seconds = 0;     // These two leave out its children.
  std::uint64_t page_faults = 0;

  std::pair<pid_t, std::uint64_t> identity() const { return {pid, started}; }
};

using ProcessList = std::vector<ProcessInfo>;

ProcessList all_processes();
bool process_exists(std::int64_t pid);

// A process id means something only within its namespace. Containers on one host each have their own.
std::string own_pid_namespace();
std::uint64_t own_start_time();  // As in ProcessInfo::started.

// Unlike process_exists(), this is false for a process that waits to be reaped, and for one that has only got
// the same id. `started` is 0 if it is not known.
bool is_process_running(std::int64_t pid, std::uint64_t started);

// Returns the running processes that pass the test, together with their descendants.
ProcessList process_trees(const std::function<bool(const ProcessInfo&)>& is_root);

// What the living threads of a process have passed to read() and write().
struct ProcessIo {
  std::uint64_t read = 0;
  std::uint64_t written = 0;
  std::uint64_t by_main_thread = 0;
};

ProcessIo io_of(pid_t pid);

bool has_handler_for(pid_t pid, int signal);

// Whether the process was started with this entry, such as "NAME=value", in its environment.
bool has_in_environment(pid_t pid, std::string_view entry);

}  // namespace ckpt::internal
