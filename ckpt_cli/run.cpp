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
    arguments.command(settings_.command);
    arguments.option("--max-restarts", "N", "Default: for as long as they bring new checkpoints",
                     [this](const std::string& text) { settings_.max_restarts = parse_count(text); });
    arguments.option("--backoff", "TIME",
                     "Before a restart; 4 times as long for each that got nowhere (default 1s)",
                     [this](const std::string& text) { settings_.backoff_seconds = parse_seconds(text); });
    arguments.option(
        "--reclaim-timeout", "TIME", "How long to wait for GPU memory to come back (default 60s)",
        [this](const std::string& text) { settings_.reclaim_timeout_seconds = parse_seconds(text); });
    arguments.option("--reclaim-tolerance", "SIZE", "How far over its baseline a GPU may stay (default 512M)",
                     [this](const std::string& text) { settings_.reclaim_tolerance = parse_size(text); });
    arguments.option(
        "--stall-timeout", "TIME", "Restart a trainer that has finished no step for this long",
        [this](const std::string& text) { settings_.stall_timeout_seconds = parse_seconds(text); });
    arguments.flag("--step-back", settings_.step_back,
                   "If the starts from one checkpoint keep failing, try the two before it");
    arguments.option("--on-event", "COMMAND",
                     "A shell line for alerts; it reads $CKPT_EVENT and $CKPT_DETAIL",
                     [this](const std::string& text) { settings_.on_event = text; });
    return {"run",
            "Run a trainer, and restart it after a crash or a hang",
            {"ckpt run runs/gpt -- python train.py",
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
