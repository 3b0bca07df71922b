// The part of StoreWriter that prunes on a trainer's behalf. writer.cpp has the part that adds checkpoints.

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>

#include "store/locks.hpp"
#include "store/prune.hpp"
#include "store/prune_plan.hpp"
#include "store/writer.hpp"

namespace ckpt::internal {

// The caller holds the store lock.
void StoreWriter::reload_checked_state() {
  reload_state();
  known_state_->check(*catalog_);
}

// Returns whether there may be anything to prune. A save that has had to repair the state prunes nothing, so
// that the warning comes before any deletion that relies on the repair.
bool StoreWriter::prepare_prune() {
  const Lock lock = lock_store(context_);
  reload_checked_state();
  policy_.reload();
  for (const std::string& name : std::set(not_discarded_)) {
    discard(name);
    reload_in_catalog(name);
  }
  const std::string missing = missing_for_prune(*catalog_);
  if (!missing.empty() && policy() != Retention{}) warn_once("nothing is pruned, because " + missing);
  return missing.empty() && !has_repaired_;
}

std::uint64_t StoreWriter::make_room(std::uint64_t bytes, bool dry_run) {
  policy_.reload();
  try {
    if (policy().max_bytes.value_or(0) == 0 || !prepare_prune()) return 0;
    return internal::make_room(*catalog_, [this] { reload_checked_state(); }, bytes, dry_run);
  } catch (const Error& error) {
    warn_once(fmt::format("nothing is pruned: {}", error.what()));
    return 0;
  }
}

// A trainer often saves before its first evaluation, so a missing metric may still come. That does not apply
// to a save without a Manager, which is recognized by a `line_token_` that is not its writer's token.
bool StoreWriter::may_be_scored_later() const {
  return line_token_ == file_->token() && std::ranges::none_of(catalog_->items(), [](const Item& it) {
           return it.entry.has_recorded_metrics ||
                  (it.metadata() && it.metadata()->reason.starts_with(recorded_reason));
         });
}

void StoreWriter::prune() {
  try {
    if (!prepare_prune()) return;
    const PruneReport report = prune_as_writer(*catalog_, [this] { reload_checked_state(); });
    awaits_first_score_ = false;
    for (const std::string& warning : report.warnings) {
      const bool is_early = warning == missing_metric_warning(policy()) && may_be_scored_later();
      awaits_first_score_ |= is_early;
      if (!is_early) warn_once(warning);
    }
    for (const std::string& error : report.errors) warn_once(error);
  } catch (const Error& error) {
    warn_once(fmt::format("nothing is pruned: {}", error.what()));
  }
}

}  // namespace ckpt::internal
