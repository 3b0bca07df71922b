#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "support/basics.hpp"

struct Outcome {
  int status = 0;  // 128 + the signal, if one ended it
  std::string out;
  std::string err;

  nlohmann::json json() const { return nlohmann::json::parse(out); }
};

inline std::string shell_word(const std::string& text) {
  std::string quoted = "'";
  for (const char character : text)
    quoted += character == '\'' ? std::string("'\\''") : std::string(1, character);
  return quoted + "'";
}

inline int exit_status(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

inline int wait_for(pid_t child) {
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return exit_status(status);
}

// Runs `action` in a child process, which exits with what it returns, or with 99 if it throws.
template <typename Action>
pid_t start_child(const Action& action) {
  const pid_t child = fork();
  if (child != 0) return child;
  try {
    _exit(action());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "in a child process: %s\n", error.what());
    _exit(99);
  }
}

// The programs are found beside this one.
inline Outcome run_shell(const std::string& command) {
  const TempDir temp;
  const std::string script = "PATH=" + shell_word(fs::canonical("/proc/self/exe").parent_path()) +
                             ":$PATH; { " + command + "\n} >" + shell_word(temp / "out") + " 2>" +
                             shell_word(temp / "err");
  const int status =
      wait_for(start_child([&] { return execlp("bash", "bash", "-c", script.c_str(), nullptr); }));
  return {status, read_text(temp / "out"), read_text(temp / "err")};
}

inline Outcome run_ckpt(const std::vector<std::string>& arguments) {
  std::string command = "ckpt";
  for (const std::string& argument : arguments) command += " " + shell_word(argument);
  return run_shell(command);
}
