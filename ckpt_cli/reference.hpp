#pragma once

#include <string>
#include <vector>

#include "command.hpp"

// The help, the man page and the shell completions, all made from what the commands declare.
namespace ckpt::cli {

struct CommandReference {
  std::string group;  // The heading under which the help lists the command.
  Command::Help help;
  std::vector<ArgumentHelp> arguments;
};
using Reference = std::vector<CommandReference>;

// `reference` may still be empty here, but must be filled before the command runs.
void add_completion(Commands& commands, const Reference& reference);
std::string help_page(const Reference& reference);
std::string help_page(const CommandReference& command);
std::string man_page(const Reference& reference);

}  // namespace ckpt::cli
