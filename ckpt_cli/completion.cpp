#include <fmt/ranges.h>

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "api/text.hpp"
#include "command.hpp"
#include "output.hpp"
#include "reference.hpp"

namespace ckpt::cli {
namespace {

// The script completes only our own fixed words. Paths are left to the shell, so that no name from a run is
// ever expanded.
constexpr std::string_view bash_script = R"(_ckpt() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} words=
  if ((COMP_CWORD == 1)); then
    words='{} --help --version'
  elif [[ $word == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{}    esac
  elif [[ ${{COMP_WORDS[1]}} == completion ]]; then
    words='bash zsh fish'
  elif ((COMP_CWORD == 3)) && [[ -n $word && ' {} ' == *" ${{COMP_WORDS[1]}} "* ]]; then
    words='latest best'
  fi
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _ckpt ckpt
)";

std::string for_bash(const Reference& reference) {
  std::vector<std::string> names, with_ref;
  std::string cases;
  for (const auto& [group, help, arguments] : reference) {
    names.push_back(help.name);
    std::vector<std::string> flags;
    for (const auto& argument : arguments) {
      flags.insert(flags.end(), argument.flags.begin(), argument.flags.end());
      if (argument.value == "REF") with_ref.push_back(help.name);
    }
    cases += fmt::format("      {}) words='{}' ;;\n", help.name, fmt::join(flags, " "));
  }
  return fmt::format(bash_script, fmt::join(names, " "), cases, fmt::join(with_ref, " "));
}

std::string fish_word(std::string_view text) {
  std::string word = "'";
  for (const char character : text)
    word.append(character == '\'' || character == '\\' ? "\\" : "").append(1, character);
  return word + "'";
}

std::string for_fish(const Reference& reference) {
  std::string script;
  for (const auto& [group, help, arguments] : reference) {
    script += fmt::format("complete -c ckpt -n __fish_use_subcommand -f -a {} -d {}\n", help.name,
                          fish_word(help.summary));
    for (const auto& argument : arguments) {
      if (argument.flags.empty()) continue;
      script += fmt::format("complete -c ckpt -n '__fish_seen_subcommand_from {}'", help.name);
      for (const std::string& flag : argument.flags)
        script += flag.starts_with("--") ? " -l " + flag.substr(2) : " -s " + flag.substr(1);
      script += fmt::format("{} -d {}\n", argument.value.empty() ? "" : " -r", fish_word(argument.help));
    }
  }
  return script;
}

class CompletionCommand final : public Command {
 public:
  explicit CompletionCommand(const Reference& reference) : reference_(reference) {}

  Help declare(Arguments& arguments) override {
    arguments.required("SHELL", shell_, "The name of your shell: bash, zsh or fish");
    return {.name = "completion",
            .summary = "Print a tab-completion script for your shell",
            .usage = {"SHELL"},
            .examples = {R"-(eval "$(ckpt completion bash)")-", "ckpt completion fish | source"}};
  }

  Exit run() override {
    const std::string shell = internal::lowercase(std::filesystem::path(shell_).filename().native());
    if (shell != "bash" && shell != "zsh" && shell != "fish")
      internal::fail(ErrorCode::invalid_argument, "there is no completion for '{}'; give bash, zsh or fish",
                     shell_);
    if (shell == "zsh")
      std::puts(
          "(( $+functions[compdef] )) || { autoload -U compinit && compinit; }\n"
          "autoload -U bashcompinit && bashcompinit");
    std::fputs((shell == "fish" ? for_fish(reference_) : for_bash(reference_)).c_str(), stdout);
    return Exit::done;
  }

 private:
  const Reference& reference_;
  std::string shell_;
};

}  // namespace

void add_completion(Commands& commands, const Reference& reference) {
  commands.push_back(std::make_unique<CompletionCommand>(reference));
}

}  // namespace ckpt::cli
