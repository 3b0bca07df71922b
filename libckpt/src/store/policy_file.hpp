#pragma once

#include <optional>

#include "base/context.hpp"
#include "retention/settings.hpp"

// Reads and writes the retention policy in ckpt.toml. The caller holds the store lock for any change.
namespace ckpt::internal {

// A file of no bytes does not count, because a copy makes the file before it fills it.
bool has_policy_file(const Context& context);

// Returns an empty policy if there is no file.
Retention read_policy(const Context& context);

void write_policy(const Context& context, const Retention& policy);

// Merges the trainer's options into the file. A setting that the trainer has not changed since `last_time`
// keeps the value that the operator gave it. Returns the policy now in force.
Retention merge_trainer_policy(const Context& context, const Settings& wanted,
                               const std::optional<Settings>& last_time);

}  // namespace ckpt::internal
