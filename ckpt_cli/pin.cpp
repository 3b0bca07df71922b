#include <memory>
#include <optional>
#include <string>

#include "command.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {
namespace {

class PinCommand final : public Command {
 public:
  explicit PinCommand(bool pin) : pin_(pin) {}

  Help declare(Arguments& arguments) override {
    arguments.directory(directory_);
    arguments.optional("REF", ref_, ref_help("latest"));
    arguments.json(json_);
    if (pin_)
      return {.name = "pin",
              .summary = "Protect a checkpoint from being pruned",
              .usage = {"DIR [REF] [OPTIONS]"},
              .examples = {"ckpt pin runs/gpt 4000", "ckpt pin runs/gpt best"}};
    return {.name = "unpin",
            .summary = "Allow a pinned checkpoint to be pruned again",
            .usage = {"DIR [REF] [OPTIONS]"},
            .examples = {"ckpt unpin runs/gpt 4000"}};
  }

  Exit run() override {
    Store store(directory_);
    const std::string ref = ref_.value_or("latest");
    const CheckpointInfo info = pin_ ? store.pin(ref) : store.unpin(ref);
    if (json_) {
      print_json(to_json(info));
    } else {
      print_line(info.id + (pin_ ? " is pinned" : " is not pinned"));
    }
    return Exit::done;
  }

 private:
  bool pin_;
  std::string directory_;
  std::optional<std::string> ref_;
  bool json_ = false;
};

}  // namespace

void add_pin(Commands& commands) {
  for (const bool pin : {true, false}) commands.push_back(std::make_unique<PinCommand>(pin));
}

}  // namespace ckpt::cli
