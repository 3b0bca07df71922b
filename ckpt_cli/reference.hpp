#pragma once

#include <string>
#include <vector>

#include "command.hpp"

// Shell completion and the man page, both made from what the commands declare.
namespace ckpt::cli {

struct CommandReference {
  struct Argument {
    std::vector<std::string> flags;  // A positional argument has none.
    std::string value;               // The name of its value, which is empty for a switch.
    std::string help;
    bool is_required;
  };

  Command::Help help;
  std::vector<Argument> arguments{};
};

using Reference = std::vector<CommandReference>;

inline constexpr const char* summary =
    "Lists, checks, prunes, rewinds and converts the checkpoints of training runs.";
inline constexpr const char* exit_codes =
    "0 done, 1 failed, 2 bad usage, 3 damage found, 4 store busy, 5 a check did not hold.";

// `reference` may still be empty here, but must be filled before the command runs.
void add_completion(Commands& commands, const Reference& reference);
std::string man_page(const Reference& reference);

}  // namespace ckpt::cli
