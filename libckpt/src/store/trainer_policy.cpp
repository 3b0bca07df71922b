#include "store/trainer_policy.hpp"

#include <utility>

#include "formats/fail.hpp"
#include "store/policy_file.hpp"
#include "store/state_check.hpp"

namespace ckpt::internal {

TrainerPolicy::TrainerPolicy(const Context& context, const Retention& wanted, Warn warn)
    : context_(context),
      warn_(std::move(warn)),
      wanted_(to_settings(from_settings(to_settings(wanted)))),
      current_(from_settings(*wanted_)) {}

void TrainerPolicy::reload() {
  try {
    if (has_policy_file(context_)) current_ = read_policy(context_);
  } catch (const Error& error) {
    warn_(fmt::format("nothing is pruned: {}", error.what()));
  }
}

void TrainerPolicy::merge(Catalog& catalog) {
  if (!wanted_ || must_wait_for_policy(catalog)) return;
  try {
    current_ =
        merge_trainer_policy(context_, *wanted_, catalog.state().trainer_policy, catalog.items().size() <= 1);
  } catch (const Error& error) {
    // No fault in ckpt.toml may prevent a checkpoint. Each save tries again.
    return warn_(fmt::format("nothing is pruned: {}", error.what()));
  }
  if (!catalog.is_state_stored() || catalog.state().trainer_policy != wanted_) {
    StoreState state = catalog.state();
    state.trainer_policy = wanted_;
    catalog.store_state(std::move(state));
  }
  wanted_.reset();
}

void TrainerPolicy::restore_file() const {
  if (is_merged() && !has_policy_file(context_)) write_policy(context_, current_);
}

}  // namespace ckpt::internal
