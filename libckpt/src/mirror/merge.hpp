#pragma once

#include <cstdint>

#include "mirror/link.hpp"

// Brings a directory's state, policy and mirror.json in line with its mirror. Nothing here writes to the
// mirror.
namespace ckpt::internal {

// A side is ahead if it has checkpoints or rollbacks that the other does not know of.
struct Lead {
  bool local_is_ahead = false;
  bool mirror_is_ahead = false;
};

// Throws a Refusal if the mirror is another run's, or if both sides are ahead.
Lead compare_lines(const Catalog& local, const MirrorScan& scan);

// Returns whether the mirror has checkpoints or a rollback that the directory lacks.
bool is_behind(const Catalog& local, const MirrorScan& scan);

enum class Merge : std::uint8_t {
  // No trainer has resumed from the directory yet, so the directory adopts the mirror's live line.
  follow,
  // A trainer may be running in the directory, so its live line must not move. The merge throws a Refusal if
  // the mirror is ahead or has been rolled back.
  stay,
};

// Merges what other owners and commands have done. Of each pin and setting, the side that has changed it
// since the last merge wins. It takes the store lock, but never holds it during a download.
void merge_from_mirror(const Link& link, const MirrorScan& scan, Merge how);

// Applies only the Change records that the directory lacks. The mirror's owner calls this. It throws a
// Refusal if one of them is a rollback.
void merge_changes(const Link& link, const MirrorScan& scan);

// Gives `both` the line that merge_from_mirror() would store, and writes nothing.
void assume_merged_state(Catalog& both, const Catalog& local, const MirrorScan& scan);

// Records that the run is mirrored although the mirror can't be reached yet, so that a prune keeps the
// checkpoints that must be uploaded.
void mark_as_mirrored(const Link& link);

}  // namespace ckpt::internal
