#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "store/catalog.hpp"

// Records loss spikes in state.json, and finds the last good checkpoint before them.
namespace ckpt::internal {

std::string describe_spike(const Spike& spike);

// Returns the newest spike that has not been rolled back, or an earlier divergence from which the loss had
// never recovered. Returns null if there is none.
const SpikeRecord* spike_to_rewind(const std::vector<SpikeRecord>& spikes);

// Whether that is such an earlier divergence.
bool rewinds_past_newest_spike(const std::vector<SpikeRecord>& spikes);

// Adds the record, or updates the last one if that is of the same spike.
void add_spike(std::vector<SpikeRecord>& spikes, const SpikeRecord& record);

// Records the spike, so that retention keeps the last good checkpoint before it. Returns the id that a
// rollback would now go to, or an empty string.
std::string record_spike(Catalog& catalog, const Spike& spike);

// Marks the spikes after `step` as rolled back, for a trainer that resumes there. Returns the newest spike
// that is not rolled back.
std::optional<Spike> roll_back_spikes_after(Catalog& catalog, std::int64_t step);

struct RollbackTarget {
  std::string id;
  std::string reason;
};

// Finds the last good checkpoint before spike_to_rewind(). Throws ErrorCode::not_found if there is no such
// spike or checkpoint.
RollbackTarget before_newest_spike(const Catalog& catalog);

}  // namespace ckpt::internal
