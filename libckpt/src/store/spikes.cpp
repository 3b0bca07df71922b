#include "store/spikes.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "formats/fail.hpp"
#include "health/spike_rule.hpp"
#include "store/locks.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t max_spikes = 100;

const SpikeRecord* newest_on_line(const std::vector<SpikeRecord>& spikes) {
  const auto found =
      std::find_if(spikes.rbegin(), spikes.rend(), [](const SpikeRecord& it) { return !it.rolled_back; });
  return found == spikes.rend() ? nullptr : &*found;
}

}  // namespace

std::string describe_spike(const Spike& spike) {
  const std::string from = std::isnan(spike.usual) ? "" : fmt::format(" from about {:.4g}", spike.usual);
  const std::string to = std::isnan(spike.loss) ? "NaN" : fmt::format("{:.4g}", spike.loss);
  return fmt::format("at step {} the loss went{} to {}", spike.step, from, to);
}

const SpikeRecord* spike_to_rewind(const std::vector<SpikeRecord>& spikes) {
  const SpikeRecord* const newest = newest_on_line(spikes);
  const SpikeRecord* chosen = newest;
  for (const SpikeRecord* it = newest; it && it != spikes.data();) {
    --it;
    const bool never_ended = it->spike.has_diverged && !std::isnan(chosen->spike.usual) &&
                             !has_recovered(chosen->spike.usual, it->spike);
    if (!it->rolled_back && newest->time - it->time < spike_hold && never_ended) chosen = it;
  }
  return chosen;
}

bool rewinds_past_newest_spike(const std::vector<SpikeRecord>& spikes) {
  return spike_to_rewind(spikes) != newest_on_line(spikes);
}

void add_spike(std::vector<SpikeRecord>& spikes, const SpikeRecord& record) {
  if (!spikes.empty() && !spikes.back().rolled_back && spikes.back().spike.step == record.spike.step) {
    spikes.back().spike.has_diverged = record.spike.has_diverged;
    spikes.back().window = record.window;
    spikes.back().is_rewind_due = record.is_rewind_due;
    return;
  }
  spikes.push_back(record);
  if (spikes.size() > max_spikes)
    spikes.erase(spikes.begin() + (spike_to_rewind(spikes) == spikes.data() ? 1 : 0));
}

GoodCheckpoint last_good_until(const Catalog& catalog, std::int64_t step) {
  GoodCheckpoint last;
  for (const Item& it : catalog.items()) {
    if (it.ours && it.live && it.is_good() && is_resume_point(*it.metadata()) && it.entry.step <= step)
      last = {it.name(), it.sequence, it.entry.step};
  }
  for (const MirroredCheckpoint& it : catalog.live_elsewhere()) {
    if (it.can_resume && it.step <= step && it.sequence > last.sequence) last = {it.id, it.sequence, it.step};
  }
  return last;
}

std::optional<SpikeRecord> roll_back_spikes_after(Catalog& catalog, std::int64_t step) {
  const auto settled = [&](StoreState state) {
    for (SpikeRecord& it : state.spikes) {
      it.rolled_back |= it.spike.step > step;
      it.is_rewind_due = false;
    }
    return state;
  };
  if (settled(catalog.state()) != catalog.state()) {
    const Lock lock = lock_store(catalog.context());
    catalog.reload_state();
    catalog.store_state(settled(catalog.state()));
  }
  const SpikeRecord* newest = newest_on_line(catalog.state().spikes);
  return newest ? std::optional(*newest) : std::nullopt;
}

const SpikeRecord& newest_spike_to_rewind(const Catalog& catalog) {
  if (const SpikeRecord* record = spike_to_rewind(catalog.state().spikes)) return *record;
  fail(ErrorCode::not_found, "{} has no loss spike on record{}", catalog.context().directory.native(),
       catalog.state().spikes.empty() ? "" : " since a trainer resumed from before the last one");
}

RollbackTarget target_before(const Catalog& catalog, const Spike& spike, const GoodCheckpoint& found) {
  if (found.id.empty()) {
    fail(ErrorCode::not_found, "{}, and {} has no good checkpoint from before that", describe_spike(spike),
         catalog.context().directory.native());
  }
  return {found.id,
          fmt::format("{}; {} is the last good checkpoint before that", describe_spike(spike), found.id)};
}

RollbackTarget before_newest_spike(const Catalog& catalog) {
  const Spike& spike = newest_spike_to_rewind(catalog).spike;
  return target_before(catalog, spike, last_good_until(catalog, last_step_before(spike)));
}

}  // namespace ckpt::internal
