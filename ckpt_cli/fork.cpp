#include <memory>
#include <string>
#include <vector>

#include "api/reference.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {
namespace {

class ForkCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.run(run_);
    arguments.describe("REF", ref_help("latest"));
    arguments.required("NEW", words_, "The directory for the new run");
    arguments.json(json_);
    return {.name = "fork",
            .summary = "Start a new run from a checkpoint of an existing one",
            .usage = {"DIR [REF] NEW [OPTIONS]"},
            .details =
                "A trainer that opens NEW resumes with that checkpoint's weights, optimizer, step and place "
                "in the data.",
            .examples = {"ckpt fork runs/gpt runs/gpt-low-lr", "ckpt fork runs/gpt best runs/gpt-from-best"}};
  }

  Exit run() override {
    if (words_.size() > 2)
      internal::fail(ErrorCode::invalid_argument, "give DIR, an optional REF, and the new directory");
    // With NEW left out by mistake, the REF would become the name of a new run.
    const std::string& target = words_.back();
    if (words_.size() == 1 &&
        (internal::Reference(target).is_keyword_or_step() || internal::step_in_name(target)))
      internal::fail(ErrorCode::invalid_argument,
                     "give the new run's directory last; if that is '{0}', write ./{0}", target);
    const CheckpointInfo info = run_.store().fork(words_.size() == 2 ? words_[0] : "latest", target);
    if (json_) {
      print_json(to_json(info));
    } else {
      print_line(fmt::format("{} now resumes from step {}, {}", target, info.step,
                             info.metadata.value_or(Metadata{}).reason));
    }
    return Exit::done;
  }

 private:
  RunArguments run_;
  std::vector<std::string> words_;  // REF, if it was given, and NEW.
  bool json_ = false;
};

}  // namespace

void add_fork(Commands& commands) { commands.push_back(std::make_unique<ForkCommand>()); }

}  // namespace ckpt::cli
