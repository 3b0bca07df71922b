#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/context.hpp"
#include "retention/settings.hpp"

// Reads and writes the retention policy in ckpt.toml. The caller holds the store lock for any change.
namespace ckpt::internal {

// A file of no bytes does not count, because a copy makes the file before it fills it.
bool has_policy_file(const Context& context);

// Returns an empty policy if there is no file.
Retention read_policy(const Context& context);

// `replaced` names the settings that the user is changing or removing. A fault in their lines is ignored, so
// that the change can fix the file.
Retention read_policy_to_change(const Context& context, const std::vector<std::string>& replaced);
void write_policy(const Context& context, const Retention& policy,
                  const std::vector<std::string>& replaced = {});

// Merges the trainer's options into the file. A setting that the trainer has not changed since `last_time`
// keeps the value that the operator gave it. Returns the policy now in force. `is_new_run` says that the
// run has at most one checkpoint, as after an import, so that a first setting can't delete any.
Retention merge_trainer_policy(const Context& context, const Settings& wanted,
                               const std::optional<Settings>& last_time, bool is_new_run);

}  // namespace ckpt::internal
