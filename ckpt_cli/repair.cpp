#include "api/repair.hpp"

#include <memory>
#include <string>

#include "command.hpp"
#include "describe.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {
namespace {

class RepairCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.directory(directory_);
    arguments.dry_run(dry_run_);
    arguments.json(json_);
    return {.name = "repair",
            .summary = "Rebuild a run's state.json, and replace damaged files",
            .usage = {"DIR [OPTIONS]"},
            .details =
                "The file state.json records a run's rollbacks and pins. It is rebuilt if it is lost, "
                "damaged or out of date. If the run has a mirror, damaged checkpoint files are replaced with "
                "the copies there.",
            .examples = {"ckpt repair runs/gpt --dry-run", "ckpt repair runs/gpt"}};
  }

  Exit run() override {
    const internal::RepairReport report = internal::repair_run(directory_, dry_run_);
    if (json_) {
      print_json({{"dry_run", dry_run_},
                  {"problem", report.problem.empty() ? Json() : Json(report.problem)},
                  {"checkpoints", to_json(report.checkpoints)},
                  {"not_recovered", report.not_recovered},
                  {"replaced", report.replaced}});
      return Exit::done;
    }
    if (!report.problem.empty()) print_rebuilt(report);
    for (const std::string& name : report.replaced)
      print_line(fmt::format("{} {} from the mirror",
                             dry_run_ ? "would replace the damaged files of" : "replaced", name));
    for (const std::string& line : report.not_recovered) print_line(line);
    if (report.problem.empty() && report.replaced.empty() && report.not_recovered.empty())
      print_line("state.json is in order; there is nothing to repair");
    return Exit::done;
  }

 private:
  void print_rebuilt(const internal::RepairReport& report) const {
    print_line(
        fmt::format("{} state.json, because {}", dry_run_ ? "would rebuild" : "rebuilt", report.problem));
    Table table({"ID", "STATUS"});
    for (const CheckpointInfo& info : report.checkpoints) table.add({info.id, status_text(info)});
    table.print();
  }

  std::string directory_;
  bool dry_run_ = false;
  bool json_ = false;
};

}  // namespace

void add_repair(Commands& commands) { commands.push_back(std::make_unique<RepairCommand>()); }

}  // namespace ckpt::cli
