#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/store.hpp"

namespace CLI {
class App;
}

namespace ckpt::cli {

enum class Exit : int { done = 0, failed = 1, usage = 2, damaged = 3, busy = 4, check_failed = 5 };

// Parses a time, in which a bare number is seconds.
double parse_seconds(const std::string& text);

// The arguments that name a run, which may be another tool's.
struct RunArguments {
  std::string directory;
  std::string pattern;

  Store store() const { return Store(directory, {}, pattern); }
};

// One row of a command's help.
struct ArgumentHelp {
  std::vector<std::string> flags;  // A positional argument has none.
  std::string value;               // The name of its value, which is empty for a switch.
  std::string help;
};

// Lets a command declare its arguments without including CLI11, whose header is too slow to compile in every
// command's file. It also collects their help, in the order of the calls.
class Arguments {
 public:
  Arguments(CLI::App& app, const std::vector<std::string>& command) : app_(app), command_(command) {}

  void directory(std::string& value);
  void run(RunArguments& run);
  void command(std::vector<std::string>& words, const std::string& help);  // The words after `--`.
  void output(const std::string& value_name, std::string& value, const std::string& help);
  void only(std::vector<std::string>& names);
  void required(const std::string& name, std::string& value, const std::string& help);
  void required(const std::string& name, std::vector<std::string>& values, const std::string& help);
  void optional(const std::string& name, std::optional<std::string>& value, const std::string& help);
  void flag(const std::string& name, bool& value, const std::string& help);

  // Adds a positional argument to the help, but not to the parser. A command uses this for an argument that
  // it picks out of a list itself.
  void describe(const std::string& name, const std::string& help) { rows_.push_back({{}, name, help}); }

  // `take` may throw Error, which becomes a usage error that names the flag.
  void option(const std::string& name, const std::string& value_name, const std::string& help,
              const std::function<void(const std::string&)>& take);

  void json(bool& value) { flag("--json", value, "Print the result as JSON"); }
  void dry_run(bool& value) { flag("-n,--dry-run", value, "Show what would happen, and change nothing"); }
  void policy(Retention& policy);

  const std::vector<ArgumentHelp>& rows() const { return rows_; }

 private:
  CLI::App& app_;
  const std::vector<std::string>& command_;
  std::vector<ArgumentHelp> rows_;
};

// One subcommand of `ckpt`. declare() binds its arguments to its fields, and run() is called after parsing.
class Command {
 public:
  struct Help {
    std::string name;
    std::string summary;             // It fits one line of the list of commands.
    std::vector<std::string> usage;  // Each form of the command, without `ckpt NAME`.
    std::string details{};
    std::vector<std::string> examples;
  };

  virtual ~Command() = default;
  virtual Help declare(Arguments& arguments) = 0;
  virtual Exit run() = 0;
};

using Commands = std::vector<std::unique_ptr<Command>>;

void add_list(Commands& commands);
void add_status(Commands& commands);
void add_inspect(Commands& commands);
void add_verify(Commands& commands);
void add_repair(Commands& commands);
void add_sync(Commands& commands);
void add_prune(Commands& commands);
void add_rollback(Commands& commands);
void add_fork(Commands& commands);
void add_policy(Commands& commands);
void add_pin(Commands& commands);
void add_record(Commands& commands);
void add_diff(Commands& commands);
void add_import(Commands& commands);
void add_export(Commands& commands);
void add_health(Commands& commands);
void add_log(Commands& commands);
void add_report(Commands& commands);
void add_run(Commands& commands);
void add_save(Commands& commands);

inline constexpr std::array run_states{RunState::running, RunState::stalled, RunState::finished,
                                       RunState::stopped, RunState::crashed, RunState::diverged};

inline std::string ref_help(const std::string& by_default) {
  return "Which checkpoint: a step, an id, latest or best (default: " + by_default + ")";
}

inline constexpr const char* major_help =
    "Make it a major checkpoint, which is kept when older routine checkpoints are pruned";

}  // namespace ckpt::cli
