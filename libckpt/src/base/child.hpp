#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/processes.hpp"
#include "fs/file_system.hpp"

// Runs a helper program from inside a trainer, whose threads, signals and other children it must not disturb.
namespace ckpt::internal {

Variables current_environment();

// Looks for the program in the PATH of `environment`. Returns an empty path if it is not there.
Path find_program(const std::string& name, const Variables& environment);

struct Child {
  Path program;
  std::vector<std::string> arguments;
  Variables environment;
  std::string input{};

  // These three are called on the thread that runs the child, the last one many times a second. If one of
  // them throws, the child is ended first.
  std::function<void(std::string_view)> on_output{};
  std::function<void(std::string_view)> on_error_output{};
  std::function<void()> tick{};
};

// Runs the program to its end, without a shell and at a lower priority. It gets a process group of its own,
// so a signal to the trainer's group passes it by, and the kernel kills it if this process dies. Returns
// nothing if the exit status is lost, as it is when the trainer ignores SIGCHLD.
std::optional<ExitStatus> run_child(const Child& child);

}  // namespace ckpt::internal
