#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "store/state.hpp"

// Reads and writes mirror.json, in which a run's directory notes what it knows of its mirror. With it, a
// prune or a listing never has to contact the mirror.
namespace ckpt::internal {

struct MirroredCheckpoint {
  enum class Place : std::uint8_t {
    mirror,
    pruned,  // It was pruned from the mirror, so the local copy need not wait to be sent.
    parts,   // Its files are on the disks of several hosts, and have yet to be committed in the mirror.
  };

  std::string id;
  std::int64_t sequence = 0;
  std::int64_t step = 0;
  bool can_resume = false;  // It is good, and all ranks saved it between two steps.
  Place place = Place::mirror;

  bool operator==(const MirroredCheckpoint&) const = default;
};

MirroredCheckpoint describe_for_record(const std::string& folder, const Manifest& manifest,
                                       MirroredCheckpoint::Place place);

struct MirrorRecord {
  std::string address{};
  bool is_copy = false;   // The file came here with a copy of the run, which does not inherit the mirror.
  bool sends = false;     // Checkpoints go from here to the mirror. If not, they have only come from there.
  std::string sending{};  // The id of the checkpoint that is on its way.
  std::string
      claim{};  // The owner's name under which this directory has last claimed the mirror, or tried to.
  std::map<std::string, MirroredCheckpoint> checkpoints{};  // By id.

  // These three are as the mirror last had them. They show which side has changed a pin or a setting since.
  std::string owner{};
  std::optional<StoreState> state{};
  Settings policy{};

  // Returns null unless this very checkpoint is on record under that folder's name.
  const MirroredCheckpoint* find(const Identity& identity, const std::string& folder) const;

  bool operator==(const MirrorRecord&) const = default;
};

// If the file can't be read, the result says that no checkpoint has reached the mirror, so that a prune keeps
// too much rather than too little.
std::optional<MirrorRecord> read_mirror_record(const Context& context);

// The caller holds the store lock. The file is written only if `change` has changed something.
void update_mirror_record(const Context& context, const std::function<void(MirrorRecord&)>& change);

}  // namespace ckpt::internal
