#pragma once

#include "base/context.hpp"
#include "retention/settings.hpp"

// ckpt.toml. Changes are made under the store lock.
namespace ckpt::internal {

// Empty if there is no file.
Retention read_policy(const Context& context);

void write_policy(const Context& context, const Retention& policy);

// Brings the trainer's options into the file. A setting that the code has not changed since `last_time` is
// left as the operator has it. Returns the policy now in force.
Retention merge_trainer_policy(const Context& context, const Settings& wanted,
                               const std::optional<Settings>& last_time);

}  // namespace ckpt::internal
