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

// Lets a command declare its arguments without including CLI11, whose header is too slow to compile in every
// command's file.
class Arguments {
 public:
  Arguments(CLI::App& app, const std::vector<std::string>& command) : app_(app), command_(command) {}

  void directory(std::string& value);
  void run(RunArguments& run);
  void command(std::vector<std::string>& words) const { words = command_; }  // The words after `--`.
  void only(std::vector<std::string>& names);
  void required(const std::string& name, std::string& value, const std::string& help);
  void required(const std::string& name, std::vector<std::string>& values, const std::string& help);
  void optional(const std::string& name, std::optional<std::string>& value, const std::string& help);
  void flag(const std::string& name, bool& value, const std::string& help);

  // `take` may throw Error, which becomes a usage error that names the flag.
  void option(const std::string& name, const std::string& value_name, const std::string& help,
              const std::function<void(const std::string&)>& take);

  void json(bool& value) { flag("--json", value, "Print JSON"); }
  void dry_run(bool& value) { flag("-n,--dry-run", value, "Say what would happen, and change nothing"); }
  void policy(Retention& policy);

 private:
  CLI::App& app_;
  const std::vector<std::string>& command_;
};

// One subcommand of `ckpt`. declare() binds its arguments to its fields, and run() is called after parsing.
class Command {
 public:
  struct Help {
    std::string name;
    std::string summary;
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

inline constexpr const char* ref_help = "A step, an id, latest or best";

}  // namespace ckpt::cli
