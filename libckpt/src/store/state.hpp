#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/context.hpp"
#include "formats/native/manifest.hpp"
#include "health/spike_rule.hpp"
#include "retention/settings.hpp"
#include "store/lineage.hpp"

// Reads and encodes state.json and writer.json, which lie at the top of a store.
namespace ckpt::internal {

struct SpikeRecord {
  Spike spike;
  Timestamp time{};
  std::int64_t held = 0;           // The sequence number of the last good checkpoint before the spike, or 0.
  bool rolled_back = false;        // A trainer has since resumed from before the spike.
  std::optional<Window> window{};  // The data that a rewind would leave out.
  bool is_rewind_due = false;      // A trainer has decided to rewind, and its next resume does so.

  // The losses are not compared, because they may be NaN.
  bool operator==(const SpikeRecord& other) const {
    return spike.step == other.spike.step && time == other.time && held == other.held &&
           rolled_back == other.rolled_back && spike.has_diverged == other.spike.has_diverged &&
           window == other.window && is_rewind_due == other.is_rewind_due;
  }
};

// The contents of state.json. It refers to checkpoints by sequence number, because a folder's name can be
// used again.
struct StoreState {
  std::string store{};
  std::map<std::string, Identity> adopted{};      // The copies that this store started from, by folder.
  std::map<std::int64_t, std::string> writers{};  // Each writer's token, by its first sequence number.
  std::vector<Move> moves{};
  std::set<std::int64_t> pins{};
  std::map<std::int64_t, std::string> damage{};
  std::optional<Settings> trainer_policy{};  // The trainer's retention options at its last start.
  std::vector<SpikeRecord> spikes{};
  // The checkpoints that have a metrics.json. No manifest lists that file, so only this shows that it is
  // missing.
  std::set<std::int64_t> scored{};
  // A pin in the event log from before this time is accounted for, even if a power cut took its unpin from
  // the log.
  Timestamp pins_changed{};
  bool is_mirrored = false;
  std::set<std::string> changes{};  // The names of the mirror's change records that this state includes.

  bool operator==(const StoreState&) const = default;
};

std::string encode_state(const StoreState& state);
StoreState parse_state(std::string_view text);
std::optional<StoreState> read_state(const Context& context);

// The contents of writer.json, which describes the trainer that opened the store last.
struct WriterRecord {
  enum class Phase : std::uint8_t { running, stopped, finished };

  std::string token;
  Host host;
  std::int64_t pid = 0;
  Timestamp started{};
  Phase phase = Phase::running;

  // Release 0.1.0 wrote none of the following.
  std::string pid_namespace{};
  std::uint64_t pid_started = 0;  // As in ProcessInfo::started.
  bool has_manager = true;
  bool is_supervised = false;  // `ckpt run` has started it.
  bool is_asked_to_stop = false;

  bool operator==(const WriterRecord&) const = default;
};

std::string encode_writer(const WriterRecord& writer);
WriterRecord parse_writer(std::string_view text);

// Returns nothing if the file is missing or damaged. That is not an error, because no checkpoint depends on
// it.
std::optional<WriterRecord> read_writer(const Context& context);

}  // namespace ckpt::internal
