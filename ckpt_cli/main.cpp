#include <CLI/CLI.hpp>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <functional>
#include <initializer_list>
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

void Arguments::directory(std::string& value) {
  required("DIR", value, "The run's directory, which holds its checkpoints");
}

void Arguments::run(RunArguments& run) {
  directory(run.directory);
  option("--pattern", "NAME",
         "For another tool's directory: how its checkpoints are named, such as 'ckpt_{step}.pth' or "
         "'step{step}_rank{rank}.pt'",
         [&run](const std::string& text) { run.pattern = text; });
}

void Arguments::command(std::vector<std::string>& words, const std::string& help) {
  words = command_;
  describe("COMMAND", help);
}

void Arguments::output(const std::string& value_name, std::string& value, const std::string& help) {
  app_.add_option("-o,--output", value)->required()->type_name(value_name);
  rows_.push_back({{"-o", "--output"}, value_name, help});
}

void Arguments::only(std::vector<std::string>& names) {
  option("--only", "PART",
         "Use only this part of the checkpoint, such as model, model.head or '*.lora_*'; may be repeated, or "
         "be a comma-separated list",
         [&names](const std::string& text) {
           for (const std::string& name : CLI::detail::split(text, ','))
             names.emplace_back(internal::trim(name));
         });
}

void Arguments::required(const std::string& name, std::string& value, const std::string& help) {
  app_.add_option(name, value)->required();
  describe(name, help);
}

void Arguments::required(const std::string& name, std::vector<std::string>& values, const std::string& help) {
  app_.add_option(name, values)->required();
  describe(name, help);
}

void Arguments::optional(const std::string& name, std::optional<std::string>& value,
                         const std::string& help) {
  app_.add_option_function<std::string>(name, [&value](const std::string& text) { value = text; });
  describe(name, help);
}

void Arguments::flag(const std::string& name, bool& value, const std::string& help) {
  app_.add_flag(name, value);
  rows_.push_back({CLI::detail::split(name, ','), "", help});
}

void Arguments::option(const std::string& name, const std::string& value_name, const std::string& help,
                       const std::function<void(const std::string&)>& take) {
  const auto take_each = [take, flag = name.substr(0, name.find(','))](const std::string& text) {
    internal::with_context(flag, [&] { take(text); });
  };
  app_.add_option(name)
      ->type_name(value_name)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->each(take_each);
  rows_.push_back({CLI::detail::split(name, ','), value_name, help});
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

struct Group {
  const char* heading;
  Commands commands;
};

// Returns the commands in the order in which the help lists them.
std::vector<Group> all_commands(const Reference& reference) {
  std::vector<Group> groups;
  const auto add_group = [&](const char* heading, std::initializer_list<void (*)(Commands&)> adders) {
    Group& group = groups.emplace_back(Group{heading, {}});
    for (const auto add : adders) add(group.commands);
  };
  add_group("Look at runs and checkpoints",
            {add_list, add_status, add_inspect, add_log, add_report, add_diff});
  add_group("Run a trainer", {add_run, add_save, add_health});
  add_group("Go back, or branch off", {add_rollback, add_fork});
  add_group("Choose which checkpoints to keep", {add_policy, add_prune, add_pin, add_record});
  add_group("Back up, check and repair", {add_sync, add_verify, add_repair});
  add_group("Work with other tools", {add_import, add_export});
  add_completion(groups.back().commands, reference);
  return groups;
}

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
  CLI::App app("", "ckpt");
  bool wants_man_page = false;
  app.add_flag("--man", wants_man_page);
  app.set_version_flag("--version", "ckpt " CKPT_VERSION);
  app.require_subcommand(0, 1);

  // These three lists are in the same order.
  Reference reference;
  Commands commands;
  std::vector<CLI::App*> parsers;
  for (Group& group : all_commands(reference)) {
    for (std::unique_ptr<Command>& command : group.commands) {
      CLI::App* parser = parsers.emplace_back(app.add_subcommand("unnamed"));
      Arguments arguments(*parser, trainer);
      const Command::Help help = commands.emplace_back(std::move(command))->declare(arguments);
      parser->name(help.name);
      reference.push_back({group.heading, help, arguments.rows()});
      reference.back().arguments.push_back({{"-h", "--help"}, "", "Show this help"});
    }
  }

  if (argc > 1 && argv[1][0] != '-') check_command_name(argv[1], reference);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    const auto chosen = std::ranges::find_if(parsers, [](const CLI::App* it) { return it->parsed(); });
    const auto position = static_cast<std::size_t>(chosen - parsers.begin());
    std::fputs((chosen == parsers.end() ? help_page(reference) : help_page(reference[position])).c_str(),
               stdout);
    return Exit::done;
  } catch (const CLI::Success& request) {
    app.exit(request);
    return Exit::done;
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    // CLI11 puts the program's name before some messages, and so does print_error().
    std::string_view message = error.what();
    if (message.starts_with("ckpt: ")) message.remove_prefix(6);
    const bool lacks_dashes = dynamic_cast<const CLI::ExtrasError*>(&error) && !chosen.empty() &&
                              chosen.front()->get_name() == "run";
    print_error(fmt::format("{}; {}see `ckpt {}--help`", message,
                            lacks_dashes ? "the trainer's command goes after --; " : "",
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
  std::fputs(help_page(reference).c_str(), stderr);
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
