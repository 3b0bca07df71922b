#include "base/process_table.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <iterator>
#include <optional>
#include <set>
#include <sstream>
#include <string>

#include "fs/files.hpp"
#include "fs/kernel_files.hpp"

namespace ckpt::internal {
namespace {

std::string process_file(pid_t pid, std::string_view name) {
  return read_kernel_file(fmt::format("/proc/{}/{}", pid, name));
}

std::uint64_t number_after(const std::string& text, std::string_view label, int base = 10) {
  const std::size_t found = text.find(label);
  return found == std::string::npos ? 0 : std::strtoull(text.c_str() + found + label.size(), nullptr, base);
}

std::optional<ProcessInfo> info_of(pid_t pid) {
  const std::string status = process_file(pid, "stat");
  // The program's name may hold any character, so the fields are counted from its end.
  std::istringstream rest(status.substr(status.rfind(')') + 1));
  const std::vector<std::string> fields{std::istream_iterator<std::string>(rest), {}};
  // The numbers are those of proc_pid_stat(5).
  constexpr std::size_t state = 3, parent = 4, group = 5, minor_faults = 10, major_faults = 12,
                        user_time = 14, system_time = 15, threads = 20, start_time = 22;
  if (fields.size() <= start_time - state) return std::nullopt;
  const auto field = [&](std::size_t number) { return number_after(fields[number - state], ""); };
  return ProcessInfo{
      pid,
      static_cast<pid_t>(field(parent)),
      static_cast<pid_t>(field(group)),
      fields[0] == "Z" && field(threads) <= 1,
      field(start_time),
      static_cast<double>(field(user_time) + field(system_time)) / static_cast<double>(sysconf(_SC_CLK_TCK)),
      field(minor_faults) + field(major_faults)};
}

}  // namespace

ProcessList all_processes() {
  ProcessList all;
  for (const std::string& name : real_file_system().list("/proc")) {
    if (name.find_first_not_of("0123456789") != std::string::npos) continue;
    if (const auto info = info_of(std::stoi(name))) all.push_back(*info);
  }
  return all;
}

bool process_exists(std::int64_t pid) {
  return pid > 0 && (kill(static_cast<pid_t>(pid), 0) == 0 || errno == EPERM);
}

std::string own_pid_namespace() { return real_file_system().read_link("/proc/self/ns/pid"); }
std::uint64_t own_start_time() { return info_of(getpid()).value_or(ProcessInfo{}).started; }

bool is_process_running(std::int64_t pid, std::uint64_t started) {
  // /proc may hide the processes of other users.
  const std::optional<ProcessInfo> info = info_of(static_cast<pid_t>(pid));
  return info ? !info->has_ended && (started == 0 || started == info->started) : process_exists(pid);
}

ProcessList process_trees(const std::function<bool(const ProcessInfo&)>& is_root) {
  ProcessList rest = all_processes(), found;
  std::erase_if(rest, [](const ProcessInfo& it) { return it.has_ended; });
  std::set<pid_t> parents;
  const auto take = [&](const auto& is_wanted) {
    return std::erase_if(rest, [&](const ProcessInfo& it) {
      if (!is_wanted(it)) return false;
      parents.insert(found.emplace_back(it).pid);
      return true;
    });
  };
  take(is_root);
  while (take([&](const ProcessInfo& it) { return parents.contains(it.parent); }) > 0) {
  }
  return found;
}

// The process's own file is not used, because it also counts the children that have been reaped.
ProcessIo io_of(pid_t pid) {
  ProcessIo io;
  try {
    for (const std::string& thread : list_if_there(real_file_system(), fmt::format("/proc/{}/task", pid))) {
      const std::string text = process_file(pid, fmt::format("task/{}/io", thread));
      const std::uint64_t read = number_after(text, "rchar:"), written = number_after(text, "wchar:");
      io.read += read;
      io.written += written;
      if (thread == std::to_string(pid)) io.by_main_thread = read + written;
    }
  } catch (const Error&) {
    // Ignored: the process has just ended.
  }
  return io;
}

bool has_handler_for(pid_t pid, int signal) {
  return (number_after(process_file(pid, "status"), "\nSigCgt:", 16) >> (signal - 1) & 1) != 0;
}

bool has_in_environment(pid_t pid, std::string_view entry) {
  return ('\0' + process_file(pid, "environ")).find(fmt::format("{0}{1}{0}", '\0', entry)) !=
         std::string::npos;
}

}  // namespace ckpt::internal
