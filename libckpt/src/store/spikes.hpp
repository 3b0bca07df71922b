#pragma once

#include "store/catalog.hpp"

// Loss spikes on record in state.json, and the checkpoints before them.
namespace ckpt::internal {

std::string describe_spike(const Spike& spike);

// The newest on the run's way, or an earlier one from which the loss had never come back. Null if there is
// none.
const SpikeRecord* spike_to_rewind(const std::vector<SpikeRecord>& spikes);

// Puts it on record, so that retention holds the last good checkpoint before it. Returns the id that a
// rollback would now go to, or "".
std::string record_spike(Catalog& catalog, const Spike& spike);

// For a trainer that goes on from `step`: later spikes are no longer on its way. Returns the newest that is.
std::optional<Spike> leave_spikes_after(Catalog& catalog, std::int64_t step);

struct RollbackTarget {
  std::string id;
  std::string reason;
};

// Throws ErrorCode::not_found.
RollbackTarget before_newest_spike(const Catalog& catalog);

}  // namespace ckpt::internal
