#include <fmt/ranges.h>

#include <string>
#include <string_view>

#include "reference.hpp"

namespace ckpt::cli {
namespace {

std::string roff(std::string_view text) {
  std::string escaped = "\\&";
  for (const char character : text) {
    escaped += character == '\\'   ? "\\e"
               : character == '-'  ? "\\-"
               : character == '\'' ? "\\(aq"
                                   : std::string(1, character);
  }
  return escaped;
}

std::string section_for(const CommandReference& command) {
  std::string usage = command.help.name, list;
  for (const auto& [flags, value, help, is_required] : command.arguments) {
    if (flags.empty()) usage += is_required ? " " + value : " [" + value + "]";
    if (!flags.empty() && flags.back() == "--help") continue;
    const std::string label =
        fmt::format("{}{}{}", fmt::join(flags, ", "), flags.empty() || value.empty() ? "" : " ", value);
    list += fmt::format(".TP\n\\fB{}\\fR\n{}\n", roff(label), roff(help));
  }
  std::string text =
      fmt::format(".SS \"{}\"\n{}.\n{}.PP\n.EX\n", roff(usage), roff(command.help.summary), list);
  for (const std::string& example : command.help.examples) text += roff(example) + "\n";
  return text + ".EE\n";
}

}  // namespace

std::string man_page(const Reference& reference) {
  std::string page = fmt::format(
      ".TH CKPT 1 \"\" \"libckpt {}\"\n.SH NAME\nckpt \\- manage the checkpoints of training runs\n"
      ".SH SYNOPSIS\n.B ckpt\n.I COMMAND DIR\n.RI [ REF ]\n.RI [ OPTIONS ]\n.SH DESCRIPTION\n{}\n"
      "DIR is a run's directory. REF is a step, an id, latest or best. "
      "A checkpoint's folder can stand for both.\n"
      ".SH COMMANDS\n",
      CKPT_VERSION, summary);
  for (const CommandReference& command : reference) page += section_for(command);
  return page + fmt::format(
                    ".SH EXIT STATUS\n{}\n.SH FILES\n.TP\n.I DIR/ckpt.toml\nThe retention policy.\n"
                    ".TP\n.I DIR/events.jsonl\nWhat happened, and why.\n",
                    exit_codes);
}

}  // namespace ckpt::cli
