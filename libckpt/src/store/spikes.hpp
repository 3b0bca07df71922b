#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "health/windows.hpp"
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

struct GoodCheckpoint {
  std::string id{};
  std::int64_t sequence = 0;  // It is 0 if there is none.
  std::int64_t step = 0;
};

// Returns the last checkpoint of the live line, here or in the mirror, that a run can resume from at `step`
// or before it.
GoodCheckpoint last_good_until(const Catalog& catalog, std::int64_t step);

// Marks the spikes after `step` as rolled back, for a trainer that has resumed there, and drops a rewind that
// it has not made. Returns the newest spike that is not rolled back.
std::optional<SpikeRecord> roll_back_spikes_after(Catalog& catalog, std::int64_t step);

struct RollbackTarget {
  std::string id;
  std::string reason;
  std::optional<Window> window{};  // Set if the run is to leave out this data.
};

// These throw ErrorCode::not_found if there is no such spike or checkpoint. The last finds the last good
// checkpoint before spike_to_rewind().
const SpikeRecord& newest_spike_to_rewind(const Catalog& catalog);
RollbackTarget target_before(const Catalog& catalog, const Spike& spike, const GoodCheckpoint& found);
RollbackTarget before_newest_spike(const Catalog& catalog);

}  // namespace ckpt::internal
