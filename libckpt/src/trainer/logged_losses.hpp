#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "base/context.hpp"
#include "store/state.hpp"

// Reads earlier losses from the event log, for a spike rule that starts in the middle of a run. A log that
// can't be read gives none, and the rule then learns from the coming steps.
namespace ckpt::internal {

// Returns the latest losses that led to the checkpoint of `last_step`, which has just been resumed.
std::map<std::int64_t, double> recent_losses(const Context& context, const StoreState& state,
                                             std::int64_t last_step, std::int64_t log_every);

// The first losses tell what the run has learned since. A thinned log keeps some of them.
std::vector<double> first_losses(const Context& context);

}  // namespace ckpt::internal
