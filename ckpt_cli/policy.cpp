#include <memory>
#include <string>
#include <vector>

#include "api/settings.hpp"
#include "command.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {
namespace {

// Times are in seconds and sizes in bytes. A setting that is not set is null.
Json policy_json(const Retention& policy) {
  const auto seconds = [](const auto& time) { return time ? Json(time->count()) : Json(); };
  return {{"keep_last", or_null(policy.keep_last)},
          {"major_every", or_null(policy.major_every)},
          {"keep_major", or_null(policy.keep_major)},
          {"keep_emergency", or_null(policy.keep_emergency)},
          {"keep_best", or_null(policy.keep_best)},
          {"best_metric", or_null(policy.best_metric)},
          {"best_mode", or_null(internal::setting_named("best_mode").get(policy))},
          {"keep_within", seconds(policy.keep_within)},
          {"keep_abandoned_for", seconds(policy.keep_abandoned_for)},
          {"max_bytes", or_null(policy.max_bytes)},
          {"keep_spikes", or_null(policy.keep_spikes)},
          {"keep_local", or_null(policy.keep_local)}};
}

void print_policy(const Retention& policy) {
  if (policy == Retention{}) print_line("no policy is set, so nothing is deleted");
  for (const internal::Setting& setting : internal::all_settings()) {
    if (const auto value = setting.get(policy)) print_line(fmt::format("{} = {}", setting.name, *value));
  }
}

class PolicyCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.directory(directory_);
    arguments.policy(changes_);
    arguments.option("--unset", "NAME",
                     "Remove the setting NAME, such as keep-last, from the policy; may be repeated",
                     [this](const std::string& name) { unset_.push_back(name); });
    arguments.json(json_);
    return {.name = "policy",
            .summary = "Show or change the rules for which checkpoints a run keeps",
            .usage = {"DIR [OPTIONS]"},
            .details =
                "The policy is stored in DIR/ckpt.toml. This command deletes nothing: the policy is applied "
                "after the trainer's next save, or by `ckpt prune`. With no setting at all, every checkpoint "
                "is kept.",
            .examples = {"ckpt policy runs/gpt", "ckpt policy runs/gpt --keep-best 2 --best-metric val_loss",
                         "ckpt policy runs/gpt --max-bytes 500G --unset keep-within"}};
  }

  Exit run() override {
    Store store(directory_);
    const bool only_show = changes_ == Retention{} && unset_.empty();
    const Retention policy = only_show ? store.policy() : store.set_policy(changes_, unset_);
    if (json_) {
      print_json(policy_json(policy));
    } else {
      print_policy(policy);
    }
    return Exit::done;
  }

 private:
  std::string directory_;
  Retention changes_;
  std::vector<std::string> unset_;
  bool json_ = false;
};

}  // namespace

void add_policy(Commands& commands) { commands.push_back(std::make_unique<PolicyCommand>()); }

}  // namespace ckpt::cli
