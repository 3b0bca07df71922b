#include <memory>
#include <string>

#include "api/supervise.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {
namespace {

class SaveCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.directory(directory_);
    arguments.flag("--major", major_, major_help);
    arguments.flag("--stop", stop_, "Also stop the trainer once it has saved, as a preemption signal would");
    arguments.json(json_);
    return {.name = "save",
            .summary = "Ask the running trainer to save a checkpoint now",
            .usage = {"DIR [OPTIONS]"},
            .details =
                "The trainer saves at its next step. This command waits until the checkpoint is safely "
                "stored, and prints its id.",
            .examples = {"ckpt save runs/gpt", "ckpt save runs/gpt --major --stop"}};
  }

  Exit run() override {
    const Store store(directory_);
    internal::save_now(store, major_, stop_, print_log, [&](const std::string& id) {
      if (json_) {
        print_json({{"id", id},
                    {"step", internal::step_in_name(id).value_or(0)},
                    {"path", (store.directory() / id).native()}});
      } else {
        print_line(id);
      }
      flush_output();
    });
    return Exit::done;
  }

 private:
  std::string directory_;
  bool major_ = false;
  bool stop_ = false;
  bool json_ = false;
};

}  // namespace

void add_save(Commands& commands) { commands.push_back(std::make_unique<SaveCommand>()); }

}  // namespace ckpt::cli
