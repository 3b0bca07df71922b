#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/context.hpp"
#include "formats/native/manifest.hpp"
#include "health/spike_rule.hpp"
#include "retention/settings.hpp"
#include "store/lineage.hpp"

// The two JSON files at the top of a store.
namespace ckpt::internal {

struct SpikeRecord {
  Spike spike;
  Timestamp time{};
  std::int64_t held = 0;     // the last good checkpoint before it, if there was one
  bool rolled_back = false;  // a trainer has since gone on from before it

  // Not by the loss, which may be NaN.
  bool operator==(const SpikeRecord& other) const {
    return spike.step == other.spike.step && time == other.time && held == other.held &&
           rolled_back == other.rolled_back;
  }
};

// state.json. Checkpoints are named by sequence number, since a folder's name can come back.
struct StoreState {
  std::string store{};
  std::map<std::string, Identity> adopted{};      // copies that this store started from, by folder
  std::map<std::int64_t, std::string> writers{};  // who wrote the checkpoints from each number on
  std::vector<Move> moves{};
  std::set<std::int64_t> pins{};
  std::map<std::int64_t, std::string> damage{};
  std::optional<Settings> trainer_policy{};  // what the code asked for last time
  std::vector<SpikeRecord> spikes{};

  bool operator==(const StoreState&) const = default;
};

std::string encode_state(const StoreState& state);
StoreState parse_state(std::string_view text);
std::optional<StoreState> read_state(const Context& context);

// writer.json: the trainer that opened the store last.
struct WriterRecord {
  enum class Phase : std::uint8_t { running, stopped, finished };

  std::string token;
  Host host;
  std::int64_t pid = 0;
  Timestamp started{};
  Phase phase = Phase::running;
};

std::string encode_writer(const WriterRecord& writer);
WriterRecord parse_writer(std::string_view text);

// Nothing if it is missing or damaged: it only describes, and no checkpoint depends on it.
std::optional<WriterRecord> read_writer(const Context& context);

}  // namespace ckpt::internal
