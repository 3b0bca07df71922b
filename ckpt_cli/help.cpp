#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>

#include "reference.hpp"

// Lays out the commands' help, for a terminal and as a man page. CLI11's own formatter is not used, because
// it can't show a command's several forms, and its older versions do not wrap lines.
namespace ckpt::cli {
namespace {

constexpr const char* purpose = "manage the checkpoints of training runs";

constexpr std::array terms{
    "A run is one training job, and DIR is the directory that holds its checkpoints. A minor checkpoint is a "
    "routine one, which a policy such as --keep-last deletes (prunes) as newer ones arrive. A major "
    "checkpoint is meant to stay. A "
    "mirror is a second copy of the run, in a bucket or another directory.",
    "A REF names one checkpoint of a run: a step such as 100, an id such as step-00000100, latest, or best "
    "(by default, the lowest loss). You can also give a checkpoint's own path in place of DIR and REF, or a "
    "mirror's URL as DIR. Write a TIME as 90s, 20m, 2h or 7d, and a SIZE as 512M or 200G."};

// Each meaning is at the index of its code.
constexpr std::array exit_codes{"Success",
                                "The command failed",
                                "The command line or ckpt.toml is not valid",
                                "A damaged checkpoint was found",
                                "A trainer is using the run or its mirror",
                                "A check failed, or diff found a difference"};

constexpr std::size_t page_width = 80;
constexpr std::size_t command_column = 14;
constexpr std::size_t argument_column = 28;

std::string label_of(const ArgumentHelp& argument) {
  return fmt::format("{}{}{}", fmt::join(argument.flags, ", "),
                     argument.flags.empty() || argument.value.empty() ? "" : " ", argument.value);
}

// Returns `line` followed by `text`, which is wrapped and starts at `column` on each line.
std::string wrapped(const std::string& text, std::string line = "", std::size_t column = 0) {
  std::string lines;
  std::istringstream words(text);
  for (std::string word; words >> word; line += word) {
    if (line.size() > column && line.size() + 1 + word.size() > page_width)
      lines += std::exchange(line, "") + "\n";
    line.resize(std::max(line.empty() ? 0 : line.size() + 1, column), ' ');
  }
  return lines + line + "\n";
}

std::string help_row(const std::string& label, const std::string& text, std::size_t column) {
  return wrapped(text, "  " + label, column);
}

std::string roff(std::string_view text) {
  std::string escaped = "\\&";
  for (const char character : text) {
    escaped += character == '\\'   ? "\\e"
               : character == '-'  ? "\\-"
               : character == '\'' ? "\\(aq"
               : character == '`'  ? "\\(ga"
                                   : std::string(1, character);
  }
  return escaped;
}

std::string man_row(const std::string& label, const std::string& text) {
  return fmt::format(".TP\n\\fB{}\\fR\n{}\n", roff(label), roff(text));
}

std::string man_section(const CommandReference& command) {
  const Command::Help& help = command.help;
  std::string text;
  for (const std::string& form : help.usage) {
    const std::string line = roff(help.name + " " + form);
    text += text.empty() ? fmt::format(".SS \"{}\"\n", line) : fmt::format("or \\fB{}\\fR\n.br\n", line);
  }
  text += roff(help.summary + ". " + help.details) + "\n";
  std::string options;
  for (const ArgumentHelp& argument : command.arguments) {
    if (std::ranges::count(argument.flags, "--help") > 0) continue;
    (argument.flags.empty() ? text : options) += man_row(label_of(argument), argument.help);
  }
  text += options + ".PP\n.EX\n";
  for (const std::string& example : help.examples) text += roff(example) + "\n";
  return text + ".EE\n";
}

}  // namespace

std::string help_page(const Reference& reference) {
  std::string page = fmt::format("ckpt: {}\n\nUsage: ckpt COMMAND [ARGUMENTS]\n", purpose);
  for (const char* paragraph : terms) page += "\n" + wrapped(paragraph);
  std::string_view group;
  for (const CommandReference& command : reference) {
    if (std::exchange(group, command.group) != command.group) page += fmt::format("\n{}:\n", group);
    page += help_row(command.help.name, command.help.summary, command_column);
  }
  page +=
      "\nOptions:\n" +
      help_row("-h, --help", "Show this page, or after a command, its options and examples", command_column) +
      help_row("--man", "Print the man page; read it with `ckpt --man | man -l -`", command_column) +
      help_row("--version", "Print the version", command_column) + "\nExit codes:\n";
  for (std::size_t code = 0; code < exit_codes.size(); ++code)
    page += fmt::format("  {}  {}\n", code, exit_codes[code]);
  return page;
}

std::string help_page(const CommandReference& command) {
  const Command::Help& help = command.help;
  std::string page = wrapped(help.summary + ".") + "\nUsage:\n";
  for (const std::string& form : help.usage) page += fmt::format("  ckpt {} {}\n", help.name, form);
  if (!help.details.empty()) page += "\n" + wrapped(help.details);
  std::string positionals, options;
  for (const ArgumentHelp& argument : command.arguments)
    (argument.flags.empty() ? positionals : options) +=
        help_row(label_of(argument), argument.help, argument_column);
  return fmt::format("{}\nArguments:\n{}\nOptions:\n{}\nExamples:\n  {}\n", page, positionals, options,
                     fmt::join(help.examples, "\n  "));
}

std::string man_page(const Reference& reference) {
  std::string page = fmt::format(
      ".TH CKPT 1 \"\" \"libckpt {}\"\n.nh\n.SH NAME\nckpt \\- {}\n"
      ".SH SYNOPSIS\n.B ckpt\n.I COMMAND\n.RI [ ARGUMENTS ]\n.SH DESCRIPTION\n",
      CKPT_VERSION, purpose);
  for (const char* paragraph : terms) page += fmt::format(".PP\n{}\n", roff(paragraph));
  page += ".SH COMMANDS\n";
  for (const CommandReference& command : reference) page += man_section(command);
  page += ".SH EXIT STATUS\n";
  for (std::size_t code = 0; code < exit_codes.size(); ++code)
    page += man_row(std::to_string(code), exit_codes[code]);
  return page + ".SH FILES\n" +
         man_row("DIR/ckpt.toml", "The policy, which says which checkpoints the run keeps") +
         man_row("DIR/events.jsonl", "The run's events, which `ckpt log` shows");
}

}  // namespace ckpt::cli
