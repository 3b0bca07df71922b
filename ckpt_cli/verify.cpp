#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "command.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {
namespace {

class VerifyCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.run(run_);
    arguments.optional("REF", ref_, ref_help("all checkpoints"));
    arguments.json(json_);
    return {.name = "verify",
            .summary = "Read checkpoints in full, and check them for damage",
            .usage = {"DIR [REF] [OPTIONS]"},
            .details = "It exits with 3 if a checkpoint is damaged.",
            .examples = {"ckpt verify runs/gpt", "ckpt verify runs/gpt latest"}};
  }

  Exit run() override {
    const std::vector<CheckpointInfo> infos = run_.store().verify(ref_);
    const auto count = [&](Status status) {
      return static_cast<std::size_t>(std::ranges::count(infos, status, &CheckpointInfo::status));
    };
    if (json_) {
      print_json(to_json(infos));
    } else {
      Table table({"", "", ""});
      for (const CheckpointInfo& info : infos)
        table.add({info.id, std::string(name_of(info.status)), info.problem});
      table.print();
      print_line(fmt::format("{} whole, {} damaged", counted(count(Status::ok), "checkpoint"),
                             count(Status::damaged)));
    }
    if (count(Status::damaged) > 0) return Exit::damaged;
    return count(Status::unreadable) > 0 ? Exit::failed : Exit::done;
  }

 private:
  RunArguments run_;
  std::optional<std::string> ref_;
  bool json_ = false;
};

}  // namespace

void add_verify(Commands& commands) { commands.push_back(std::make_unique<VerifyCommand>()); }

}  // namespace ckpt::cli
