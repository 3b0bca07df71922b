#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "api/files.hpp"
#include "api/text.hpp"
#include "api/windows.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {
namespace {

void print_ids(std::string_view label, const std::vector<CheckpointInfo>& infos) {
  if (infos.empty()) return;
  std::string ids = infos.front().id;
  if (infos.size() > 1) ids += (infos.size() == 2 ? " and " : " to ") + infos.back().id;
  print_line(fmt::format("{} {}: {}", label, counted(infos.size(), "checkpoint"), ids));
}

class RollbackCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.run(run_);
    arguments.optional("REF", ref_, "The checkpoint to resume from: a step, an id, latest or best");
    arguments.flag("--before-spike", before_spike_,
                   "Go back to the last good checkpoint before the newest loss spike");
    arguments.flag("--skip-data", skip_data_,
                   "With --before-spike, also make the trainer skip the batches at which the loss rose");
    arguments.flag("--undo", undo_, "Undo the last rollback");
    arguments.dry_run(dry_run_);
    arguments.json(json_);
    return {
        .name = "rollback",
        .summary = "Make the run resume from an earlier checkpoint",
        .usage = {"DIR REF [OPTIONS]", "DIR --before-spike [--skip-data] [OPTIONS]", "DIR --undo [OPTIONS]"},
        .details =
            "Stop the trainer first. Nothing is deleted: the later checkpoints are abandoned, and by default "
            "stay on disk for a week, unless the policy's --max-bytes needs the room. Until then you can "
            "undo the rollback.",
        .examples = {"ckpt rollback runs/gpt 4000",
                     "ckpt rollback runs/gpt --before-spike --skip-data --dry-run",
                     "ckpt rollback runs/gpt --undo"}};
  }

  Exit run() override {
    Store store = run_.store();
    const bool path_names_checkpoint = !internal::is_same_file(run_.directory, store.directory());
    if (std::ranges::count(std::array{undo_, before_spike_, ref_ || path_names_checkpoint}, true) != 1)
      internal::fail(ErrorCode::invalid_argument,
                     "give either a checkpoint to go back to, --before-spike, or --undo");
    if (skip_data_ && !before_spike_)
      internal::fail(ErrorCode::invalid_argument,
                     "--skip-data needs --before-spike, because it skips the batches around that spike");
    const RollbackReport report = undo_           ? store.undo_rollback(dry_run_)
                                  : skip_data_    ? internal::rewind_before_spike(store, dry_run_)
                                  : before_spike_ ? store.rollback_before_spike(dry_run_)
                                                  : store.rollback(ref_.value_or("latest"), dry_run_);
    if (json_) {
      print_json({{"dry_run", dry_run_},
                  {"latest", to_json(report.latest)},
                  {"abandoned", to_json(report.abandoned)},
                  {"revived", to_json(report.revived)},
                  {"reason", report.reason.empty() ? Json() : Json(report.reason)}});
      return Exit::done;
    }
    if (!report.reason.empty()) print_line(report.reason);
    print_line(
        fmt::format("the run {} from {}", dry_run_ ? "would resume" : "now resumes", report.latest.id));
    print_ids(dry_run_ ? "would set aside" : "set aside", report.abandoned);
    print_ids(dry_run_ ? "would bring back" : "brought back", report.revived);
    return Exit::done;
  }

 private:
  RunArguments run_;
  std::optional<std::string> ref_;
  bool before_spike_ = false;
  bool skip_data_ = false;
  bool undo_ = false;
  bool dry_run_ = false;
  bool json_ = false;
};

}  // namespace

void add_rollback(Commands& commands) { commands.push_back(std::make_unique<RollbackCommand>()); }

}  // namespace ckpt::cli
