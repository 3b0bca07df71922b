#include <CLI/CLI.hpp>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api/settings.hpp"
#include "api/supervise.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "output.hpp"
#include "reference.hpp"
#include "suggestion.hpp"

namespace ckpt::cli {

double parse_seconds(const std::string& text) {
  if (text.empty() || text.find_first_not_of("0123456789.") != std::string::npos)
    return static_cast<double>(internal::parse_duration(text).count());
  return std::min(internal::parse_number(text), 1e9);
}

void Arguments::directory(std::string& value) { required("DIR", value, "The run's directory"); }

void Arguments::run(RunArguments& run) {
  directory(run.directory);
  option("--pattern", "NAME",
         "Another tool's files or folders, such as 'ckpt_{step}.pth' or 'step{step}_rank{rank}.pt'",
         [&run](const std::string& text) { run.pattern = text; });
}

void Arguments::only(std::vector<std::string>& names) {
  option("--only", "PART", "Such as model, model.head or '*.lora_*'; may be repeated, or a list with commas",
         [&names](const std::string& text) {
           for (const std::string& name : CLI::detail::split(text, ','))
             names.emplace_back(internal::trim(name));
         });
}

void Arguments::required(const std::string& name, std::string& value, const std::string& help) {
  app_.add_option(name, value, help)->required()->type_name("");
}

void Arguments::required(const std::string& name, std::vector<std::string>& values, const std::string& help) {
  app_.add_option(name, values, help)->required()->type_name("");
}

void Arguments::optional(const std::string& name, std::optional<std::string>& value,
                         const std::string& help) {
  app_.add_option_function<std::string>(
          name, [&value](const std::string& text) { value = text; }, help)
      ->type_name("");
}

void Arguments::flag(const std::string& name, bool& value, const std::string& help) {
  app_.add_flag(name, value, help);
}

void Arguments::option(const std::string& name, const std::string& value_name, const std::string& help,
                       const std::function<void(const std::string&)>& take) {
  const auto take_each = [take, flag = name.substr(0, name.find(','))](const std::string& text) {
    internal::with_context(flag, [&] { take(text); });
  };
  app_.add_option(name)
      ->description(help)
      ->type_name(value_name)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->each(take_each);
}

void Arguments::policy(Retention& policy) {
  for (const internal::Setting& setting : internal::all_settings()) {
    std::string flag = "--" + std::string(setting.name);
    std::ranges::replace(flag, '_', '-');
    option(flag, std::string(setting.value_name), std::string(setting.help),
           [&policy, &setting](const std::string& text) { setting.set(policy, text); });
  }
}

namespace {

constexpr const char* footer =
    "A checkpoint's own folder or file can stand for DIR and REF, and a mirror's URL for DIR.\n`ckpt COMMAND "
    "--help` has examples.\n\n"
    "Exit codes: ";

CommandReference reference_for(const CLI::App& parser, const Command::Help& help) {
  CommandReference command{help};
  for (const CLI::Option* option : parser.get_options()) {
    std::vector<std::string> flags;
    for (const std::string& name : option->get_snames()) flags.push_back("-" + name);
    for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
    std::string value = flags.empty() ? option->get_name() : option->get_type_name();
    if (value.empty()) value = "FILE";
    if (option->get_expected_max() == 0) value.clear();
    command.arguments.push_back({flags, value, option->get_description(), option->get_required()});
  }
  return command;
}

// Appends the examples to the help as they are, because CLI11's own formatter would reflow them.
class Formatter final : public CLI::Formatter {
 public:
  std::string make_help(const CLI::App* app, std::string name, CLI::AppFormatMode mode) const override {
    std::string help = CLI::Formatter::make_help(app, std::move(name), mode);
    if (mode == CLI::AppFormatMode::Sub) return help;
    help.erase(help.find_last_not_of('\n') + 1);
    return help + "\n\n" + endings.at(app) + "\n";
  }

  std::map<const CLI::App*, std::string> endings;
};

// Removes the trainer's command line from `ckpt run ... -- COMMAND`, and returns it. CLI11 must not see these
// words, because it would split one such as "[1,2]".
std::vector<std::string> cut_off_command(int& argc, char** argv) {
  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  if (dashes == end || std::string_view(argv[1]) != "run") return {};
  argc = static_cast<int>(dashes - argv);
  return {dashes + 1, end};
}

Exit run(int argc, char** argv) {
  if (argc == 1 && argv[0] == internal::keeper_name) return static_cast<Exit>(internal::run_keeper());
  const std::vector<std::string> trainer = cut_off_command(argc, argv);
  Commands commands;
  for (const auto add : {add_list,     add_status, add_inspect, add_verify, add_repair, add_sync, add_prune,
                         add_rollback, add_fork,   add_policy,  add_pin,    add_record, add_diff, add_import,
                         add_export,   add_health, add_log,     add_report, add_run,    add_save}) {
    add(commands);
  }
  Reference reference;
  add_completion(commands, reference);
  CLI::App app(summary, "ckpt");
  bool wants_man_page = false;
  app.add_flag("--man", wants_man_page, "Print the man page, for `man -l -`");
  const auto formatter = std::make_shared<Formatter>();
  app.formatter(formatter);
  formatter->endings[&app] = std::string(footer) + exit_codes;
  app.set_version_flag("--version", "ckpt " CKPT_VERSION);
  app.require_subcommand(0, 1);

  std::vector<CLI::App*> parsers;
  for (const auto& command : commands) {
    CLI::App* parser = parsers.emplace_back(app.add_subcommand("unnamed"));
    Arguments arguments(*parser, trainer);
    const Command::Help help = command->declare(arguments);
    parser->name(help.name)->description(help.summary);
    reference.push_back(reference_for(*parser, help));
    std::string& ending = formatter->endings[parser] = "Examples:";
    for (const std::string& example : help.examples) ending += "\n  " + example;
  }
  if (argc > 1 && argv[1][0] != '-') check_command_name(argv[1], reference);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return Exit::done;
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    // CLI11 puts the program's name before some messages, and so does print_error().
    std::string_view message = error.what();
    if (message.starts_with("ckpt: ")) message.remove_prefix(6);
    print_error(fmt::format("{}; see `ckpt {}--help`", message,
                            chosen.empty() ? "" : chosen.front()->get_name() + " "));
    return Exit::usage;
  }
  for (std::size_t position = 0; position < commands.size(); ++position) {
    if (parsers[position]->parsed()) return commands[position]->run();
  }
  if (wants_man_page) {
    std::fputs(man_page(reference).c_str(), stdout);
    return Exit::done;
  }
  std::fputs(app.help().c_str(), stderr);
  return Exit::usage;
}

}  // namespace
}  // namespace ckpt::cli

int main(int argc, char** argv) {
  using namespace ckpt::cli;
  try {
    const Exit exit = run(argc, argv);
    flush_output();
    return static_cast<int>(exit);
  } catch (const ckpt::Error& error) {
    print_error(error.what());
    return static_cast<int>(exit_for(error));
  } catch (const std::exception& error) {
    print_error(error.what());
    return static_cast<int>(Exit::failed);
  }
}
