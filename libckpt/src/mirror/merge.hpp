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

// Whether the mirror has a later line than the directory, or a rollback that it lacks.
bool is_behind(const Catalog& local, const MirrorScan& scan);

enum class Merge : std::uint8_t {
  // No trainer has resumed from the directory yet, so it takes on a line that the mirror has moved.
  follow,
  // A trainer may be going on from it. This throws a Refusal if the mirror is ahead or has been rolled back.
  stay,
};

// Merges what other owners and commands have done. Of each pin and setting, the side that has changed it
// since the last merge wins. It takes the store lock, but never holds it during a download.
void merge_from_mirror(const Link& link, const MirrorScan& scan, Merge how);

// Makes only the new changes, for the mirror's owner. It throws a Refusal for a rollback.
void merge_changes(const Link& link, const MirrorScan& scan);

// Gives `both` the line that merge_from_mirror() would store, and writes nothing.
void assume_merged_state(Catalog& both, const Catalog& local, const MirrorScan& scan);

// Makes a prune keep what has to reach a mirror that can't be contacted yet.
void mark_as_mirrored(const Link& link);

}  // namespace ckpt::internal
