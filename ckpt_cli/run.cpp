#include <algorithm>
#include <memory>
#include <string>
#include <string_view>

#include "api/supervise.hpp"
#include "api/text.hpp"
#include "command.hpp"
#include "output.hpp"

namespace ckpt::cli {

using namespace internal;

namespace {

class RunCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.directory(directory_);
    arguments.command(settings_.command, "The command that starts the trainer, with its arguments");
    arguments.option("--max-restarts", "N", "Restart the trainer at most N times (default: no limit)",
                     [this](const std::string& text) { settings_.max_restarts = parse_count(text); });
    arguments.option("--backoff", "TIME",
                     "How long to wait before a restart (default: 1s). The wait is multiplied by 4 for each "
                     "start in a row that saved no newer checkpoint",
                     [this](const std::string& text) { settings_.backoff_seconds = parse_seconds(text); });
    arguments.option(
        "--reclaim-timeout", "TIME",
        "Before a restart, wait at most this long for the last start's GPU memory to be freed (default: 60s)",
        [this](const std::string& text) { settings_.reclaim_timeout_seconds = parse_seconds(text); });
    arguments.option("--reclaim-tolerance", "SIZE",
                     "Count a GPU's memory as freed once its use is at most this much above the use before "
                     "the first start (default: 512M)",
                     [this](const std::string& text) { settings_.reclaim_tolerance = parse_size(text); });
    arguments.option(
        "--stall-timeout", "TIME",
        "Restart the trainer if it finishes no step for this long (default: hangs are not detected)",
        [this](const std::string& text) { settings_.stall_timeout_seconds = parse_seconds(text); });
    arguments.flag("--step-back", settings_.step_back,
                   "If three starts from the same checkpoint fail, roll back and try up to two earlier "
                   "checkpoints before giving up");
    arguments.option("--on-event", "LINE",
                     "Run this shell command line after each crash, hang, loss spike or other alert. It gets "
                     "the event's name in $CKPT_EVENT and a description in $CKPT_DETAIL",
                     [this](const std::string& text) { settings_.on_event = text; });
    return {.name = "run",
            .summary = "Start a trainer, and restart it if it crashes or hangs",
            .usage = {"DIR [OPTIONS] -- COMMAND..."},
            .details =
                "DIR must be the directory that the trainer saves to. `ckpt run` exits with 0 when the "
                "trainer has succeeded, and with 75 when it was preempted. It gives up, and exits with 1, "
                "after three starts in a row that saved no newer checkpoint.",
            .examples = {
                "ckpt run runs/gpt -- python train.py",
                "ckpt run runs/gpt --stall-timeout 20m --step-back -- torchrun --nproc-per-node 8 train.py",
                "ckpt run runs/gpt --on-event 'logger \"$CKPT_EVENT: $CKPT_DETAIL\"' -- ./train"}};
  }

  Exit run() override {
    if (settings_.command.empty())
      fail(ErrorCode::invalid_argument,
           "the command is missing; it goes after --, as in `ckpt run DIR -- python train.py`");
    return static_cast<Exit>(supervise(directory_, print_log, settings_));
  }

 private:
  std::string directory_;
  SupervisorOptions settings_;
};

}  // namespace

void add_run(Commands& commands) { commands.push_back(std::make_unique<RunCommand>()); }

}  // namespace ckpt::cli
